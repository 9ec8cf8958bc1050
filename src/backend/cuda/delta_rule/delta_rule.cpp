#include "backend/cuda/delta_rule/delta_rule.h"

#include <algorithm>

#include "backend/cuda/delta_rule/kernels.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

using delta::kChunk;

/// Bounds the scratch memory: 2,048 rows and the ragged ends of a few spans. A larger step takes several
/// slabs.
constexpr int kMaxSlabChunks = 144;

int slab_chunks(const StepLimits& limits) {
  const int ragged_ends = limits.sequences * 2 * (kChunk - 1);
  return std::min({(limits.prompt_rows + ragged_ends) / kChunk, limits.prompt_rows, kMaxSlabChunks});
}

std::byte* take_slab(ScratchLayout& layout, const DeltaShape& shape, const StepLimits& limits) {
  const size_t chunk_bytes =
      delta::with_head_dim(shape, [](auto dim) { return sizeof(delta::Chunk<dim()>); });
  return layout.take<std::byte>(chunk_bytes * shape.value_heads * slab_chunks(limits));
}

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

  ScratchLayout layout(context.scratch);
  std::byte* memory = take_slab(layout, op.shape, context.limits);
  const int capacity = slab_chunks(context.limits);
  for (int first = 0; first < chunks; first += capacity) {
    const delta::Slab slab{.memory = memory, .first = first, .count = std::min(capacity, chunks - first)};
    delta::prepare_chunks(context, step, op, slab);
    delta::carry_states(context, step, op, slab);
  }
}

}  // namespace

size_t delta_rule_scratch_bytes(const DeltaShape& shape, const StepLimits& limits) {
  require(shape.head_dim == 32 || shape.head_dim == 64 || shape.head_dim == 128,
          "the GPU runs delta-rule heads of width 32, 64 or 128, not {}; use --device cpu", shape.head_dim);
  require(shape.decay_rank % 16 == 0 && shape.decay_rank <= delta::kMaxDecayRank,
          "the GPU runs decay ranks that are multiples of 16 up to {}, not {}; use --device cpu",
          delta::kMaxDecayRank, shape.decay_rank);
  ScratchLayout layout;
  take_slab(layout, shape, limits);
  return layout.bytes();
}

void delta_rule(const Context& context, const StepView& step, const DeltaRuleOp& op) {
  if (step.row_class == RowClass::Prompt) {
    run_prompt(context, step, op);
  } else {
    delta::fold_and_reply(context, step, op);
  }
}

}  // namespace bellows::cuda
