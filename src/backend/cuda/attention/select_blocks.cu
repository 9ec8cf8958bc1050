// One kernel scores the far blocks and notes the best score in each group of neighbours. The k best blocks
// lie in the k best groups, so the second kernel reads only those: two small selections in place of a large
// one.

#include <algorithm>
#include <span>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/parts.h"
#include "backend/cuda/attention/scratch.h"
#include "backend/cuda/attention/top_k.cuh"
#include "backend/cuda/launch.cuh"
#include "base/error.h"

namespace bellows::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kLaneBlocks = 4;  // of a tile, the neighbours whose scores a lane receives
constexpr int kTileRows = 8;
constexpr int kChunkDims = 32;
constexpr int kRowsPerWarp = kMaxReplyRows;
static_assert(AttentionCache::kMinPageRows % kTileBlocks == 0 && kMaxReplyRowsPerSequence <= kTileRows);

/// A tile of index keys as tensor-core operands, straight from global memory. A dot product may take its
/// terms in any order, so lane (g, t) holds dimensions 8t to 8t + 7 of each chunk, for blocks 4g to 4g + 3.
template <int kChunks>
class KeyTile {
 public:
  /// Blocks from `end` on repeat the last one.
  __device__ __forceinline__ KeyTile(const StepView& step, const SequenceSpan& span, const AttentionOp& op,
                                     int first_block, int end)
      : first_block_(first_block + lane() / 4 * kLaneBlocks), chunks_(op.shape.index_dim / kChunkDims) {
    const Stream& stream = op.cache.index_blocks;
    const std::byte* tile = step.cache_row<std::byte>(span, stream, first_block);
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i) {
      const std::byte* row = tile + (min(first_block_ + i, end - 1) - first_block) * stream.row_bytes;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk < chunks_) keys_[chunk][i] = load<uint4>(row + sizeof(Bf16) * first_dimension(chunk));
      }
    }
  }

  /// Scores the tile for step rows [first_row, end_row), at most kTileRows, the first at `position`.
  /// `queries` begin with that row's.
  __device__ __forceinline__ void score(const AttentionOp& op, FloatRows queries, const Scores& scores,
                                        int first_row, int end_row, int position) const {
    const float* query = queries.row(min(lane() / 4, end_row - 1 - first_row));
    float4 parts[kChunks][2];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk >= chunks_) continue;
      parts[chunk][0] = load<float4>(query + first_dimension(chunk));
      parts[chunk][1] = load<float4>(query + first_dimension(chunk) + 4);
    }
    Sums sums;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk >= chunks_) continue;
      const uint4(&keys)[kLaneBlocks] = keys_[chunk];
      sums.add({{keys[0].x, keys[1].x, keys[0].y, keys[1].y}, {keys[2].x, keys[3].x, keys[2].y, keys[3].y}},
               parts[chunk][0]);
      sums.add({{keys[0].z, keys[1].z, keys[0].w, keys[1].w}, {keys[2].z, keys[3].z, keys[2].w, keys[3].w}},
               parts[chunk][1]);
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const int offset = lane() % 4 * 2 + column;
      write(sums, column, op.shape.far_blocks(position + offset), scores, first_row + offset, end_row);
    }
  }

 private:
  /// A query is the sum of two bf16 vectors, which keeps 16 bits of it.
  struct Sums {
    float coarse[2][4] = {};
    float fine[2][4] = {};

    __device__ __forceinline__ void add(const uint32_t (&keys)[2][4], float4 query) {
      const uint32_t first = pack_bf16(query.x, query.y);
      const uint32_t second = pack_bf16(query.z, query.w);
      const uint32_t first_rest = pack_bf16(query.x - low_bf16(first), query.y - high_bf16(first));
      const uint32_t second_rest = pack_bf16(query.z - low_bf16(second), query.w - high_bf16(second));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_bf16(coarse[half], keys[half], first, second);
        mma_bf16(fine[half], keys[half], first_rest, second_rest);
      }
    }

    [[nodiscard]] __device__ __forceinline__ float at(int block, int column) const {
      return coarse[block / 2][block % 2 * 2 + column] + fine[block / 2][block % 2 * 2 + column];
    }
  };

  static __device__ int lane() { return static_cast<int>(threadIdx.x) % kWarp; }
  static __device__ int first_dimension(int chunk) { return chunk * kChunkDims + lane() % 4 * 8; }

  __device__ __forceinline__ void write(const Sums& sums, int column, int far, const Scores& scores, int row,
                                        int end_row) const {
    uint32_t bits[kLaneBlocks];
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i)
      bits[i] = first_block_ + i < far ? ordered_bits(sums.at(i, column)) : 0;
    uint32_t best = max(max(bits[0], bits[1]), max(bits[2], bits[3]));
    for (int size = kLaneBlocks; size < scores.group_size(); size *= 2) {
      best = max(best, __shfl_xor_sync(kAllLanes, best, size));  // that many blocks on is that many lanes on
    }
    if (row >= end_row) return;
    store(scores.blocks_of(row) + first_block_, make_uint4(bits[0], bits[1], bits[2], bits[3]));
    if ((first_block_ & (scores.group_size() - 1)) == 0) {
      scores.groups_of(row)[first_block_ >> scores.group_shift] = best;
    }
  }

  uint4 keys_[kChunks][kLaneBlocks];
  int first_block_;
  int chunks_;
};

/// The warp brings the tile that starts at `block` to L2.
__device__ __forceinline__ void prefetch_tile(const StepView& step, const SequenceSpan& span,
                                              const Stream& stream, int block) {
  constexpr int kPrefetchBytes = 64;
  const std::byte* tile = step.cache_row<std::byte>(span, stream, block);
  for (int offset = static_cast<int>(threadIdx.x) % kWarp * kPrefetchBytes;
       offset < kTileBlocks * stream.row_bytes; offset += kWarp * kPrefetchBytes) {
    prefetch_to_l2(tile + offset);
  }
}

/// The whole block copies at most kTileRows queries into shared memory. If each warp read them for each tile,
/// all would queue for the same few lines of the L2 cache.
template <int kChunks>
__device__ __forceinline__ FloatRows share_queries(FloatRows queries, int rows) {
  constexpr int kWidth = kChunks * kChunkDims + 8;  // spreads rows over the banks
  __shared__ alignas(16) float shared[kTileRows][kWidth];
  const int quads = queries.width / 4;
  for (int i = static_cast<int>(threadIdx.x); i < rows * quads; i += kScoreWarps * kWarp) {
    copy_async(&shared[i / quads][i % quads * 4], queries.row(i / quads) + i % quads * 4);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  return {shared[0], kWidth};
}

/// The grid is (blocks that share the tiles, runs of the sequence's rows, sequences).
template <int kChunks, bool kReply>
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    score_kernel(StepView step, AttentionOp op, Scores scores) {
  release_successor();
  const SequenceSpan span = step.spans[blockIdx.z];
  const int first_row = max(span.first_row, scores.first_row) + static_cast<int>(blockIdx.y) * kRowsPerWarp;
  const int end_row =
      min(min(span.first_row + span.rows, scores.first_row + scores.rows), first_row + kRowsPerWarp);
  const int row_to_position = span.position - span.first_row;
  const int far = op.shape.far_blocks(end_row - 1 + row_to_position);
  const int blocks_first = static_cast<int>(blockIdx.x) * kScoreWarps * kTileBlocks;
  if (first_row < end_row && far > op.shape.top_blocks && blocks_first < far) {
    const int first = blocks_first + static_cast<int>(threadIdx.x / kWarp) * kTileBlocks;
    const int stride = static_cast<int>(gridDim.x) * kScoreWarps * kTileBlocks;
    for (int block = first + stride; block < far; block += stride)
      prefetch_tile(step, span, op.cache.index_blocks, block);
    KeyTile<kChunks> keys(step, span, op, first < far ? first : blocks_first, far);
    wait_for_predecessor();

    FloatRows queries{op.index_queries.row(first_row), op.index_queries.width};
    if constexpr (kReply) queries = share_queries<kChunks>(queries, end_row - first_row);
    for (int block = first; block < far; block += stride) {
      if (block != first) keys = {step, span, op, block, far};
#pragma unroll 1
      for (int row = first_row; row < end_row; row += kTileRows) {
        keys.score(op, {queries.row(row - first_row), queries.width}, scores, row, end_row,
                   row + row_to_position);
      }
    }
  }
  // Other idle blocks make room at once.
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) wait_for_predecessor();
}

template <bool kReply>
auto score_kernel_for(int index_dim) {
  return index_dim <= 128 ? score_kernel<128 / kChunkDims, kReply>
                          : score_kernel<kMaxIndexDim / kChunkDims, kReply>;
}

static_assert(sizeof(TopK) == ChoiceLayout::kTopKBytes);
static_assert(kPortableSharedBytes / sizeof(uint32_t) <= TopK::kMaxCount);

/// The whole block copies values source(0) to source(count - 1), which are neighbours in fours.
template <typename Source>
__device__ __forceinline__ void fetch(uint32_t* values, int count, const Source& source) {
  for (int i = 4 * static_cast<int>(threadIdx.x); i < count; i += 4 * TopK::kThreads) {
    copy_async(values + i, source(i));
  }
  commit_copies();
  wait_for_copies<0>();
}

__global__ void __launch_bounds__(TopK::kThreads)
    choose_kernel(StepView step, AttentionOp op, Scores scores) {
  release_successor();
  const int row = scores.first_row + static_cast<int>(blockIdx.x);
  const int sequence = step.row_sequence[row];
  const SequenceSpan span = step.spans[max(sequence, 0)];
  const int far = sequence < 0 ? 0 : op.shape.far_blocks(span.position + row - span.first_row);
  const int k = op.shape.top_blocks;
  int32_t* selected = op.selected + static_cast<ptrdiff_t>(row) * k;
  wait_for_predecessor();
  if (far <= k) {
    for (int i = static_cast<int>(threadIdx.x); i < far; i += TopK::kThreads) selected[i] = i;
    return;
  }

  TopK& top = *dynamic_shared<TopK>();
  auto* best_groups = reinterpret_cast<int*>(&top + 1);
  auto* values = reinterpret_cast<uint32_t*>(best_groups + ChoiceLayout(op.shape, scores).groups);
  const int groups = ceil_div(far, scores.group_size());
  fetch(values, groups, [&](int i) { return scores.groups_of(row) + i; });
  top.select(values, groups, min(groups, k), [&](int rank, int group) { best_groups[rank] = group; });
  __syncthreads();

  const int candidates = min(groups, k) << scores.group_shift;
  const auto block_of = [&](int i) {
    return (best_groups[i >> scores.group_shift] << scores.group_shift) + (i & (scores.group_size() - 1));
  };
  fetch(values, candidates, [&](int i) { return scores.blocks_of(row) + block_of(i); });
  top.select(values, candidates, k, [&](int rank, int i) { selected[rank] = block_of(i); });
}

/// The most far blocks that a row of the step can have.
int most_far_blocks(const Context& context, const StepView& step, const AttentionShape& shape) {
  if (step.row_class == RowClass::Reply) return shape.far_blocks(context.limits.context - 1);
  int most = 0;
  for (const SequenceSpan& span : std::span(step.host_spans, step.sequences)) {
    if (span.rows > 0) most = std::max(most, shape.far_blocks(span.position + span.rows - 1));
  }
  return most;
}

void launch_scoring(const Context& context, const StepView& step, const AttentionOp& op,
                    const Scores& scores) {
  const int tiles = scores.stride / kTileBlocks;
  // Reply rows get what fits beside the matrix product, so that the keys arrive while it runs.
  const int most_blocks = step.row_class == RowClass::Prompt
                              ? tiles
                              : ceil_div(context.device.multiprocessors, std::min(step.sequences, 4));
  const dim3 blocks(std::min(most_blocks, tiles / kScoreWarps), ceil_div(scores.rows, kRowsPerWarp),
                    step.sequences);
  const auto kernel = step.row_class == RowClass::Reply ? score_kernel_for<true>(op.shape.index_dim)
                                                        : score_kernel_for<false>(op.shape.index_dim);
  launch(context, kernel, {blocks, dim3(kScoreWarps * kWarp)}, step, op, scores);
}

}  // namespace

void select_blocks(const Context& context, const StepView& step, const AttentionOp& op) {
  const int far = most_far_blocks(context, step, op.shape);
  if (far == 0) return;
  Scores scores;
  int slice_rows = step.rows;
  if (far > op.shape.top_blocks) {
    Arena scratch(context.scratch);
    scores = plan_scores(scratch, op.shape, context.limits);
    slice_rows = scores.narrow_to(far);
  }
  for (; scores.first_row < step.rows; scores.first_row += slice_rows) {
    scores.rows = std::min(slice_rows, step.rows - scores.first_row);
    launch_scoring(context, step, op, scores);
    launch(context, choose_kernel,
           {dim3(scores.rows), dim3(TopK::kThreads), ChoiceLayout(op.shape, scores).bytes()}, step, op,
           scores);
  }
}

}  // namespace bellows::cuda
