#include "backend/cuda/attention/attention.h"

#include <algorithm>
#include <span>

#include "backend/cuda/attention/parts.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

void require_supported(const AttentionShape& shape) {
  require(shape.head_dim == 64 || shape.head_dim == 128 || shape.head_dim == 256,
          "attention heads of width {} cannot run on CUDA, which has 64, 128 and 256; use --device cpu",
          shape.head_dim);
  require(shape.rotary_dim % 8 == 0,
          "a rotary width of {} cannot run on CUDA, which needs a multiple of 8; use --device cpu",
          shape.rotary_dim);
  require(shape.heads <= kMaxHeadsPerKeyHead * shape.kv_heads,
          "{} query heads over {} key heads cannot run on CUDA, which allows {} for each; use --device cpu",
          shape.heads, shape.kv_heads, kMaxHeadsPerKeyHead);
  if (!shape.sparse()) return;
  require(shape.index_dim % 32 == 0 && shape.index_dim <= kMaxIndexDim,
          "an indexer of width {} cannot run on CUDA, which has multiples of 32 up to {}; use --device cpu",
          shape.index_dim, kMaxIndexDim);
  // So a reply row's far blocks were all written by earlier steps, and can be fetched ahead.
  require(shape.window >= kMaxReplyRowsPerSequence,
          "an attention window of {} cannot run on CUDA, which needs at least {}; use --device cpu",
          shape.window, kMaxReplyRowsPerSequence);
}

Partials reply_partials(ScratchLayout& scratch, const AttentionShape& shape, int rows, int context) {
  const int keys = shape.sparse() ? std::min(shape.window, context) : context;
  const int window_slots = std::min(ceil_div(keys, kSplitQuantum), kWindowSplits) + 1;
  return Partials::take(scratch, shape, rows, RowSplits(shape, context).far_count + window_slots);
}

Partials prompt_partials(ScratchLayout& scratch, const AttentionShape& shape, int rows, int context) {
  return Partials::take(scratch, shape, rows, shape.far_blocks(context) > 0 ? 1 : 0);
}

bool has_far_blocks(const StepView& step, const AttentionShape& shape) {
  return std::ranges::any_of(std::span(step.host_spans, step.sequences), [&](const SequenceSpan& span) {
    return span.rows > 0 && shape.far_blocks(span.position + span.rows - 1) > 0;
  });
}

}  // namespace

size_t attention_scratch_bytes(const AttentionShape& shape, const StepLimits& limits) {
  require_supported(shape);
  ScratchLayout reply;
  reply_partials(reply, shape, limits.reply_rows, limits.context);
  ScratchLayout prompt;
  prompt_partials(prompt, shape, limits.prompt_rows, limits.context);
  return std::max({reply.bytes(), prompt.bytes(), selection_scratch_bytes(shape, limits)});
}

void attend(const Context& context, const StepView& step, const AttentionOp& op) {
  ScratchLayout scratch(context.scratch);
  if (step.row_class == RowClass::Reply) {
    attend_reply(context, step, op, reply_partials(scratch, op.shape, step.rows, context.limits.context));
    return;
  }
  const Partials far = prompt_partials(scratch, op.shape, step.rows, context.limits.context);
  if (has_far_blocks(step, op.shape)) attend_far_blocks(context, step, op, far);
  attend_windows(context, step, op, far);
}

}  // namespace bellows::cuda
