// The kernels that attend in splits: all of a reply row's keys, and a prompt row's far blocks.

#include <algorithm>

#include "backend/cuda/attention/parts.h"
#include "backend/cuda/attention/split_attention.cuh"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda {
namespace {

constexpr int kWideQueryTiles = kMaxHeadsPerKeyHead / 8;
constexpr int kMostBlocksPerMultiprocessor = 4;

/// Consecutive rows of a sequence that share their window splits, and the work items that they make.
class RowRun {
 public:
  /// The longest run from the span's row `first`.
  __device__ __forceinline__ RowRun(const AttentionShape& shape, const SequenceSpan& span, int first,
                                    int most_rows)
      : shape_(shape),
        first_row_(span.first_row + first),
        position_(span.position + first),
        rows_(min(span.rows - first, most_rows)),
        splits_(shape, position_) {
    RowSplits last = splits_;
    for (; rows_ > 1; --rows_) {
      const RowSplits candidate(shape, position_ + rows_ - 1);
      if (candidate.window_length != splits_.window_length) continue;
      last = candidate;
      break;
    }
    splits_.window_last = last.window_last;
    splits_.far_count = last.far_count;
  }

  [[nodiscard]] __device__ int rows() const { return rows_; }
  [[nodiscard]] __device__ int items() const {
    return (window_splits() + rows_ * splits_.far_count) * shape_.kv_heads;
  }

  /// It has no keys if it is a far split that only later rows have.
  [[nodiscard]] __device__ __forceinline__ Split split(int item, int tile_keys) const {
    Split split{
        .first_row = first_row_, .rows = rows_, .position = position_, .kv_head = item % shape_.kv_heads};
    const int index = item / shape_.kv_heads;
    if (index < window_splits()) {
      split.index = splits_.window_first + index;
      split.begin = max(split.index * splits_.window_length, shape_.window_start(position_));
      split.end = min((split.index + 1) * splits_.window_length, position_ + rows_);
    } else {
      const int row = (index - window_splits()) % rows_;
      split.first_row += row;
      split.position += row;
      split.rows = 1;
      split.far = true;
      split.index = (index - window_splits()) / rows_;
      split.begin = split.index * splits_.far_length;
      split.end = min(split.begin + splits_.far_length, selected_blocks(shape_, split.position));
    }
    split.origin = split.begin / tile_keys * tile_keys;
    return split;
  }

 private:
  [[nodiscard]] __device__ int window_splits() const {
    return splits_.window_last - splits_.window_first + 1;
  }

  const AttentionShape& shape_;
  int first_row_;
  int position_;
  int rows_;
  RowSplits splits_;  // of all its rows together
};

/// Deals the work items of all sequences to the blocks in turn.
template <typename Attention>
__global__ void __launch_bounds__(Attention::kThreads)
    reply_kernel(StepView step, AttentionOp op, Partials partials, float scale) {
  release_successor();
  const int most_rows = Attention::kQueries / (op.shape.heads / op.shape.kv_heads);
  int item = static_cast<int>(blockIdx.x);
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const SequenceSpan span = step.spans[sequence];
    for (int first = 0; first < span.rows;) {
      const RowRun run(op.shape, span, first, most_rows);
      for (; item < run.items(); item += static_cast<int>(gridDim.x)) {
        const Split split = run.split(item, Attention::kTileKeys);
        if (split.begin >= split.end) continue;
        if (split.far) wait_for_predecessor();
        Attention attention(step, span, op, split);
        attention.prefetch();
        attention.describe_queries(partials);
        wait_for_predecessor();
        attention.run(partials, scale);
      }
      item -= run.items();
      first += run.rows();
    }
  }
  if (blockIdx.x == 0) wait_for_predecessor();
}

/// A block merges one head of one row, and a thread two of its dimensions. Every load is issued before any is
/// used, because the step waits for this kernel's latency.
__global__ void merge_kernel(StepView step, AttentionOp op, Partials partials, float scale) {
  release_successor();
  const int head = static_cast<int>(blockIdx.x);
  const int row = static_cast<int>(blockIdx.y);
  const int dimension = 2 * static_cast<int>(threadIdx.x);
  const int head_dim = op.shape.head_dim;
  const int sequence = step.row_sequence[row];
  const SequenceSpan span = step.spans[max(sequence, 0)];
  const int slots = sequence < 0 ? 0 : RowSplits(op.shape, span.position + row - span.first_row).count();
  const int first = partials.index(row, head, 0);
  wait_for_predecessor();
  if (slots == 0) return;

  constexpr int kSlotsPerLane = ceil_div(kMaxSplits, kWarp);
  float2 weights[kSlotsPerLane];
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + static_cast<int>(threadIdx.x) % kWarp;
    weights[i] = slot < slots ? partials.weights[first + slot] : make_float2(-INFINITY, 0);
  }
  const float* source = partials.values + static_cast<ptrdiff_t>(first) * head_dim + dimension;
  float2 values[kMaxSplits];
#pragma unroll
  for (int slot = 0; slot < kMaxSplits; ++slot) {
    values[slot] = slot < slots ? load<float2>(source + slot * head_dim) : make_float2(0, 0);
  }
  const float* gates = op.projected.row(row) + head * op.shape.query_stride() + head_dim;
  const float2 gate = op.shape.gated ? load<float2>(gates + dimension) : make_float2(INFINITY, INFINITY);

  float best = -INFINITY;
#pragma unroll
  for (const float2& weight : weights) best = fmaxf(best, weight.x);
  best = warp_max(best);
  float factors[kSlotsPerLane];
  float total = 0;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    factors[i] = exp2_fast((weights[i].x - best) * scale);
    total += factors[i] * weights[i].y;
  }
  total = warp_sum(total);
  float2 sum = make_float2(0, 0);
#pragma unroll
  for (int slot = 0; slot < kMaxSplits; ++slot) {
    const float factor = __shfl_sync(kAllLanes, factors[slot / kWarp], slot % kWarp);
    sum.x += factor * values[slot].x;
    sum.y += factor * values[slot].y;
  }
  store(op.out.row<Bf16>(row) + head * head_dim + dimension,
        pack_bf16(__fdividef(sum.x, total) * sigmoid(gate.x), __fdividef(sum.y, total) * sigmoid(gate.y)));
}

/// Neighbouring rows select many of the same blocks, so rows run along x, where they meet in L2.
template <typename Attention>
__global__ void __launch_bounds__(Attention::kThreads)
    far_kernel(StepView step, AttentionOp op, Partials partials, float scale) {
  wait_for_predecessor();
  const int row = static_cast<int>(blockIdx.x);
  const int sequence = step.row_sequence[row];
  if (sequence < 0) return;
  const SequenceSpan span = step.spans[sequence];
  const int position = span.position + row - span.first_row;
  const Split split{.first_row = row,
                    .rows = 1,
                    .position = position,
                    .kv_head = static_cast<int>(blockIdx.y),
                    .far = true,
                    .end = selected_blocks(op.shape, position)};
  if (split.end == 0) return;
  Attention attention(step, span, op, split);
  attention.describe_queries(partials);
  attention.run(partials, scale);
}

/// Calls `action` with the type of the smallest SplitAttention that takes `rows` rows at once.
template <typename Action>
void with_split_attention(const AttentionShape& shape, int rows, const Action& action) {
  with_head_dim(shape, [&](auto dim) {
    if (rows * (shape.heads / shape.kv_heads) <= 8) {
      action(std::type_identity<SplitAttention<decltype(dim)::value, 1>>{});
    } else {
      action(std::type_identity<SplitAttention<decltype(dim)::value, kWideQueryTiles>>{});
    }
  });
}

}  // namespace

void attend_reply(const Context& context, const StepView& step, const AttentionOp& op,
                  const Partials& partials) {
  const float scale = score_scale(op.shape);
  const int rows = std::min(step.rows, context.limits.reply_rows_per_sequence);
  with_split_attention(op.shape, rows, [&](auto type) {
    using Attention = typename decltype(type)::type;
    constexpr int kBytes = sizeof(typename Attention::Shared);
    const int resident = std::clamp(context.device.shared_bytes / kBytes, 1, kMostBlocksPerMultiprocessor);
    const int most_items = step.rows * op.shape.kv_heads * partials.slots;
    const dim3 blocks(std::min(most_items, resident * context.device.multiprocessors));
    launch(context, reply_kernel<Attention>, {blocks, dim3(Attention::kThreads), kBytes}, step, op, partials,
           scale);
  });
  launch(context, merge_kernel, {dim3(op.shape.heads, step.rows), dim3(op.shape.head_dim / 2)}, step, op,
         partials, scale);
}

void attend_far_blocks(const Context& context, const StepView& step, const AttentionOp& op,
                       const Partials& far) {
  with_split_attention(op.shape, 1, [&](auto type) {
    using Attention = typename decltype(type)::type;
    launch(
        context, far_kernel<Attention>,
        {dim3(step.rows, op.shape.kv_heads), dim3(Attention::kThreads), sizeof(typename Attention::Shared)},
        step, op, far, score_scale(op.shape));
  });
}

}  // namespace bellows::cuda
