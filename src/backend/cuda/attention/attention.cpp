#include "backend/cuda/attention/attention.h"

#include <algorithm>
#include <span>

#include "backend/cuda/attention/parts.h"
#include "backend/cuda/attention/scratch.h"

namespace bellows::cuda {
namespace {

bool has_far_blocks(const StepView& step, const AttentionShape& shape) {
  return std::ranges::any_of(std::span(step.host_spans, step.sequences), [&](const SequenceSpan& span) {
    return span.rows > 0 && shape.far_blocks(span.position + span.rows - 1) > 0;
  });
}

}  // namespace

void attend(const Context& context, const StepView& step, const AttentionOp& op) {
  Arena scratch(context.scratch);
  if (step.row_class == RowClass::Reply) {
    ReplyScratch reply = reply_scratch(scratch, op.shape, step.rows, context.limits.context);
    if (op.far_cache.counters != nullptr) {
      fetch_far_rows(context, step, op, reply.far_rows);
    } else {
      reply.far_rows = nullptr;
    }
    attend_reply(context, step, op, reply);
    return;
  }
  const Partials far = prompt_partials(scratch, op.shape, step.rows, context.limits.context);
  if (has_far_blocks(step, op.shape)) attend_far_blocks(context, step, op, far);
  attend_windows(context, step, op, far);
}

}  // namespace bellows::cuda
