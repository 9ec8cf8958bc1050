// The kernels that attend in splits: all of a reply row's keys, and a prompt row's far blocks.

#include <algorithm>

#include "backend/cuda/attention/parts.h"
#include "backend/cuda/attention/split_attention.cuh"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda {
namespace {

constexpr int kWideQueryTiles = kMaxHeadsPerKeyHead / 8;
/// The grid offers a multiprocessor about this many blocks, so that those of short sequences even out.
constexpr int kBlocksPerMultiprocessor = 4;
/// But even a row of a large batch is spread over this many for each key head, in case it is the long one.
constexpr int kFewestBlocksPerRow = 8;

/// A reply row's share of the work. A run of its sequence's rows read their window together, and deal its
/// splits among themselves; a row's far splits are its own.
class RowWork {
 public:
  __device__ __forceinline__ RowWork(const AttentionShape& shape, const SequenceSpan& span, int row,
                                     int most_rows)
      : shape_(shape),
        row_(row),
        position_(span.position + row - span.first_row),
        splits_(shape, span, position_) {
    const int first = position_ - (row - span.first_row) % most_rows;
    const int era = position_ / kSplitEra * kSplitEra;
    run_begin_ = max(first, era);
    run_end_ = min(min(first + most_rows, span.position + span.rows), era + kSplitEra);
    first_split_ = shape.window_start(run_begin_) / splits_.window_length + position_ - run_begin_;
    keys_end_ = last_key(shape, span, run_end_ - 1) + 1;
    const int splits = (keys_end_ - 1) / splits_.window_length + 1 - first_split_;
    window_splits_ = ceil_div(splits, run_rows());
  }

  [[nodiscard]] __device__ int count() const { return window_splits_ + splits_.far_count; }

  [[nodiscard]] __device__ __forceinline__ Split split(int item, int kv_head,
                                                       const std::byte* const* far_rows) const {
    if (item >= window_splits_) {
      const int index = item - window_splits_;
      const int end = min((index + 1) * splits_.far_length, selected_blocks(shape_, position_));
      return {row_, 1, position_, kv_head, true, index, index * splits_.far_length, end, far_rows};
    }
    const int index = first_split_ + item * run_rows();
    const int begin = max(index * splits_.window_length, shape_.window_start(run_begin_));
    const int end = min((index + 1) * splits_.window_length, keys_end_);
    return {row_ - (position_ - run_begin_), run_rows(), run_begin_, kv_head, false, index, begin, end};
  }

 private:
  [[nodiscard]] __device__ int run_rows() const { return run_end_ - run_begin_; }

  const AttentionShape& shape_;
  int row_;
  int position_;
  RowSplits splits_;
  int run_begin_;  // positions
  int run_end_;
  int keys_end_;
  int first_split_;
  int window_splits_;
};

/// The grid is (key heads, rows, blocks that share the row's work). Its registers leave room on the
/// multiprocessor for a block of the matrix product and one of store_keys: 200 + 3 x 80 + 72 is all 512.
template <typename Attention>
__global__ void __maxnreg__(200)
    reply_kernel(StepView step, AttentionOp op, ReplyScratch scratch, float scale) {
  release_successor();
  const int row = static_cast<int>(blockIdx.y);
  const int sequence = step.row_sequence[row];
  if (sequence >= 0) {
    const SequenceSpan span = step.spans[sequence];
    const RowWork work(op.shape, span, row, Attention::kQueries / (op.shape.heads / op.shape.kv_heads));
    Attention attention(step, span, op, scratch.partials);
    for (int item = static_cast<int>(blockIdx.z); item < work.count(); item += static_cast<int>(gridDim.z)) {
      attention.start(work.split(item, static_cast<int>(blockIdx.x), scratch.far_rows));
      attention.prefetch();
      attention.finish(scale);
    }
  }
  // Other idle blocks make room at once.
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) wait_for_predecessor();
}

/// A block merges one head of one row, and a thread two of its dimensions. Every load is issued before any is
/// used, because the step waits for this kernel's latency.
template <int kDim>
__global__ void merge_kernel(StepView step, AttentionOp op, Partials partials, float scale) {
  release_successor();
  const int head = static_cast<int>(blockIdx.x);
  const int row = static_cast<int>(blockIdx.y);
  const int dimension = 2 * static_cast<int>(threadIdx.x);
  const int sequence = step.row_sequence[row];
  const SequenceSpan span = step.spans[max(sequence, 0)];
  const int slots =
      sequence < 0 ? 0 : RowSplits(op.shape, span, span.position + row - span.first_row).count();
  const int first = partials.index(row, head, 0);
  wait_for_predecessor();
  if (op.far_cache.counters != nullptr && head == 0 && row == 0 && dimension == 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&op.far_cache.counters->clock), 1ULL);
  }
  if (slots == 0) return;

  constexpr int kSlotsPerLane = ceil_div(kMaxSplits, kWarp);
  float2 weights[kSlotsPerLane];
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + static_cast<int>(threadIdx.x) % kWarp;
    weights[i] = slot < slots ? partials.weights[first + slot] : make_float2(-INFINITY, 0);
  }
  const float* source = partials.values + static_cast<ptrdiff_t>(first) * kDim + dimension;
  float2 values[kMaxSplits];
#pragma unroll
  for (int slot = 0; slot < kMaxSplits; ++slot) {
    values[slot] = slot < slots ? load<float2>(source + slot * kDim) : make_float2(0, 0);
  }
  const float* gates = op.projected.row(row) + head * op.shape.query_stride() + kDim;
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
  store(op.out.row<Bf16>(row) + head * kDim + dimension,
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
  Attention attention(step, span, op, partials);
  attention.start(split);
  attention.finish(scale);
}

/// Calls action.operator()<Attention>() with the smallest SplitAttention that takes `rows` rows at once. Int8
/// caches, which are not tuned, have only the wide one.
template <typename Action>
void with_split_attention(const AttentionOp& op, int rows, const Action& action) {
  with_cache_type(op, [&]<int kDim, CacheFormat kFormat>() {
    if constexpr (kFormat == CacheFormat::Native) {
      if (rows * (op.shape.heads / op.shape.kv_heads) <= 8) {
        action.template operator()<SplitAttention<kDim, kFormat, 1>>();
        return;
      }
    }
    action.template operator()<SplitAttention<kDim, kFormat, kWideQueryTiles>>();
  });
}

}  // namespace

void attend_reply(const Context& context, const StepView& step, const AttentionOp& op,
                  const ReplyScratch& scratch) {
  const float scale = score_scale(op.shape);
  const int even_share =
      kBlocksPerMultiprocessor * context.device.multiprocessors / (step.rows * op.shape.kv_heads);
  const dim3 blocks(op.shape.kv_heads, step.rows,
                    std::min(scratch.partials.slots, std::max(even_share, kFewestBlocksPerRow)));
  with_split_attention(op, std::min(step.rows, context.limits.reply_rows_per_sequence),
                       [&]<typename Attention>() {
                         launch(context, reply_kernel<Attention>,
                                {blocks, dim3(Attention::kThreads), sizeof(typename Attention::Shared)}, step,
                                op, scratch, scale);
                       });
  with_cache_type(op, [&]<int kDim, CacheFormat /*kFormat*/>() {
    launch(context, merge_kernel<kDim>, {dim3(op.shape.heads, step.rows), dim3(kDim / 2)}, step, op,
           scratch.partials, scale);
  });
}

void attend_far_blocks(const Context& context, const StepView& step, const AttentionOp& op,
                       const Partials& far) {
  const dim3 blocks(step.rows, op.shape.kv_heads);
  with_split_attention(op, 1, [&]<typename Attention>() {
    launch(context, far_kernel<Attention>,
           {blocks, dim3(Attention::kThreads), sizeof(typename Attention::Shared)}, step, op, far,
           score_scale(op.shape));
  });
}

}  // namespace bellows::cuda
