#include "backend/cuda/delta_rule/delta_rule.h"

#include <algorithm>

#include "backend/cuda/delta_rule/kernels.h"
#include "backend/cuda/delta_rule/scratch.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

void run_prompt(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  int chunks = 0;
  bool pending = false;
  for (const SequenceSpan& span : std::span(step.host_spans, step.sequences)) {
    chunks += delta::chunk_count(span);
    pending |= span.pending > 0;
  }
  if (pending) delta::fold_and_reply(context, step, op);
  require(step.rows <= context.limits.prompt_rows, "a step has {} prompt rows, but at most {} were planned",
          step.rows, context.limits.prompt_rows);

  Arena arena(context.scratch);
  std::byte* memory = take_slab(arena, op.shape, context.limits);
  const int capacity = slab_chunks(context.limits);
  for (int first = 0; first < chunks; first += capacity) {
    const delta::Slab slab{.memory = memory, .first = first, .count = std::min(capacity, chunks - first)};
    delta::prepare_chunks(context, step, op, slab);
    delta::carry_states(context, step, op, slab);
  }
}

}  // namespace

void delta_rule(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  if (step.row_class == RowClass::Prompt) {
    run_prompt(context, step, op);
  } else {
    delta::fold_and_reply(context, step, op);
  }
}

}  // namespace bellows::cuda
