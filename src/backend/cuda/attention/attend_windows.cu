// Flash attention for prompt rows. A query is one head of one row; a block takes 128 consecutive queries of
// one key head through the tiles of their windows. Tiles start at fixed positions, and a tile that a query
// cannot see leaves its sums as they were, so its bits do not depend on where the prompt was cut.

#include <algorithm>
#include <cfloat>
#include <climits>
#include <span>

#include "backend/cuda/attention/cached_vectors.cuh"
#include "backend/cuda/attention/parts.h"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockQueries = 16 * kWarps;
constexpr int kTileKeys = 32;
constexpr int kStages = 3;

/// Each row is a key and its value, padded so that eight rows cover all banks.
template <int kDim>
using Tile = Bf16[kTileKeys][2 * kDim + 8];

__device__ int lane() { return static_cast<int>(threadIdx.x) % kWarp; }

struct Query {
  int row = 0;  // in the step
  int head = 0;
  int position = 0;
};

/// The queries of one key head of one sequence, by row and then by head.
struct Queries {
  SequenceSpan span;
  int kv_head = 0;
  int group = 0;

  [[nodiscard]] __device__ int count() const { return span.rows * group; }

  /// Past the end, the last one again.
  [[nodiscard]] __device__ Query operator[](int index) const {
    const int query = min(index, count() - 1);
    return {span.first_row + query / group, kv_head * group + query % group, span.position + query / group};
  }
};

/// The running softmax of a warp's 16 queries, of which lane (g, t) has g and g + 8.
template <int kDim>
class WarpAttention {
 public:
  /// Takes up query `half` of the lane's two, from where its far blocks left it.
  __device__ __forceinline__ void start(int half, const Query& query, const AttentionOp& op,
                                        const Partials& far) {
    positions_[half] = query.position;
    const Bf16* vector = op.queries.row<Bf16>(query.row) + query.head * kDim + lane() % 4 * 2;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      queries_[step][half] = load<uint32_t>(vector + 16 * step);
      queries_[step][half + 2] = load<uint32_t>(vector + 16 * step + 8);
    }
    const bool has_far = op.shape.far_blocks(query.position) > 0;
    const int partial = far.index(query.row, query.head, 0);
    // The maximum is finite, so that hidden keys make no NaN.
    const float2 weights = has_far ? far.weights[partial] : make_float2(-FLT_MAX, 0);
    maxima_[half] = weights.x;
    weights_[half] = lane() % 4 == 0 ? weights.y : 0;
    const float* values = far.values + static_cast<ptrdiff_t>(partial) * kDim + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float2 pair = has_far ? load<float2>(values + 8 * i) : make_float2(0, 0);
      values_[i][2 * half] = pair.x;
      values_[i][2 * half + 1] = pair.y;
    }
  }

  /// Calls `between` while the first product is under way.
  template <typename Action>
  __device__ __forceinline__ void add_tile(const Tile<kDim>& tile, int first_key, int window, float scale,
                                           const Action& between) {
    Scores scores = {};
    score(scores, tile);
    between();
    if (first_key + kTileKeys - 1 > positions_[0] || positions_[1] - first_key >= window) {
      hide(scores, first_key, window);
    }
    weigh(scores, scale);
    add_values(scores, tile);
  }

  __device__ __forceinline__ void finish(int half, const Query& query, bool wanted,
                                         const AttentionOp& op) const {
    const float scale = 1 / warp_sum<4>(weights_[half]);
    if (!wanted) return;
    const int column = lane() % 4 * 2;
    const float* gates = op.projected.row(query.row) + query.head * op.shape.query_stride() + kDim + column;
    uint32_t pairs[kDim / 8];
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float2 gate = op.shape.gated ? load<float2>(gates + 8 * i) : make_float2(INFINITY, INFINITY);
      pairs[i] = pack_bf16(values_[i][2 * half] * scale * sigmoid(gate.x),
                           values_[i][2 * half + 1] * scale * sigmoid(gate.y));
    }
    Bf16* out = op.out.row<Bf16>(query.row) + query.head * kDim + column;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) store(out + 8 * i, pairs[i]);
  }

 private:
  static constexpr int kSteps = kDim / 16;
  using Scores = float[kTileKeys / 8][4];

  __device__ __forceinline__ void score(Scores& scores, const Tile<kDim>& tile) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
        uint32_t keys[4];
        load_matrices(keys, &tile[16 * i + lane() / 16 * 8 + lane() % 8][16 * step + lane() / 8 % 2 * 8]);
        mma_bf16(scores[2 * i], queries_[step], keys[0], keys[1]);
        mma_bf16(scores[2 * i + 1], queries_[step], keys[2], keys[3]);
      }
    }
  }

  __device__ __forceinline__ void hide(Scores& scores, int first_key, int window) const {
#pragma unroll
    for (int i = 0; i < kTileKeys / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int age = positions_[j / 2] - (first_key + 8 * i + lane() % 4 * 2 + j % 2);
        if (age < 0 || age >= window) scores[i][j] = -INFINITY;
      }
    }
  }

  /// Turns scores into weights, and moves the sums to the new maxima.
  __device__ __forceinline__ void weigh(Scores& scores, float scale) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = maxima_[half];
#pragma unroll
      for (const auto& part : scores) best = fmaxf(best, fmaxf(part[2 * half], part[2 * half + 1]));
      best = warp_max<4>(best);
      factors[half] = exp2_fast((maxima_[half] - best) * scale);
      maxima_[half] = best;
      float sum = 0;
#pragma unroll
      for (auto& part : scores) {
        part[2 * half] = exp2_fast((part[2 * half] - best) * scale);
        part[2 * half + 1] = exp2_fast((part[2 * half + 1] - best) * scale);
        sum += part[2 * half] + part[2 * half + 1];
      }
      weights_[half] = fmaf(weights_[half], factors[half], sum);
    }
    if (__all_sync(kAllLanes, factors[0] == 1 && factors[1] == 1)) return;
#pragma unroll
    for (auto& part : values_) {
#pragma unroll
      for (int j = 0; j < 4; ++j) part[j] *= factors[j / 2];
    }
  }

  __device__ __forceinline__ void add_values(const Scores& weights, const Tile<kDim>& tile) {
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      const float (&low)[4] = weights[2 * step];
      const float (&high)[4] = weights[2 * step + 1];
      const uint32_t packed[4] = {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]),
                                  pack_bf16(high[0], high[1]), pack_bf16(high[2], high[3])};
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        uint32_t values[4];
        load_matrices_transposed(values, &tile[16 * step + lane() % 16][kDim + 16 * i + lane() / 16 * 8]);
        mma_bf16(values_[2 * i], packed, values[0], values[1]);
        mma_bf16(values_[2 * i + 1], packed, values[2], values[3]);
      }
    }
  }

  uint32_t queries_[kSteps][4];
  float values_[kDim / 8][4];
  float maxima_[2];
  float weights_[2];  // the sum over this lane's keys
  int positions_[2];
};

/// Copies the thread's share of the tile at `first_key`. Rows outside [begin, end) become zeros: a weight of
/// 0 would not hide NaN.
template <int kDim, CacheFormat kFormat>
__device__ __forceinline__ void fill_stage(int stage, const StepView& step, const AttentionOp& op,
                                           const Queries& queries, int first_key, int begin, int end) {
  static_assert(kThreads == kTileKeys * kLanesPerVector);
  Tile<kDim>& tile = dynamic_shared<Tile<kDim>>()[stage];
  const int row = static_cast<int>(threadIdx.x) / kLanesPerVector;
  const int key = min(max(first_key + row, begin), end - 1);
  const std::byte* from = step.cache_row<std::byte>(queries.span, op.cache.tokens, key);
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    copy_vector<kDim, kFormat>(&tile[row][part * kDim], from, 2 * queries.kv_head + part,
                               2 * op.shape.kv_heads, key == first_key + row);
  }
  commit_copies();
}

/// The grid is (key heads, blocks of queries, sequences). Later queries have more keys, so they go first.
template <int kDim, CacheFormat kFormat>
__global__ void __launch_bounds__(kThreads)
    window_kernel(StepView step, AttentionOp op, Partials far, float scale) {
  wait_for_predecessor();
  const Queries queries{step.spans[blockIdx.z], static_cast<int>(blockIdx.x),
                        op.shape.heads / op.shape.kv_heads};
  const int first_query = static_cast<int>(gridDim.y - 1 - blockIdx.y) * kBlockQueries;
  if (first_query >= queries.count()) return;
  const int begin = op.shape.window_start(queries[first_query].position);
  const int end = queries[first_query + kBlockQueries - 1].position + 1;
  const int origin = begin / kTileKeys * kTileKeys;

  const auto fill = [&](int stage, int first_key) {
    fill_stage<kDim, kFormat>(stage, step, op, queries, first_key, begin, end);
  };
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fill(stage, origin + stage * kTileKeys);
  const int own_query = first_query + static_cast<int>(threadIdx.x) / kWarp * 16 + lane() / 4;
  WarpAttention<kDim> attention;
#pragma unroll
  for (int half = 0; half < 2; ++half) attention.start(half, queries[own_query + 8 * half], op, far);

  const int window = op.shape.sparse() ? op.shape.window : INT_MAX;
  int stage = 0;
  for (int first_key = origin; first_key < end; first_key += kTileKeys) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this tile is there, and the last one is finished with
    attention.add_tile(dynamic_shared<Tile<kDim>>()[stage], first_key, window, scale, [&] {
      fill(stage == 0 ? kStages - 1 : stage - 1, first_key + (kStages - 1) * kTileKeys);
    });
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies<0>();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = own_query + 8 * half;
    attention.finish(half, queries[query], query < queries.count(), op);
  }
}

}  // namespace

void attend_windows(const Context& context, const StepView& step, const AttentionOp& op,
                    const Partials& far) {
  int most_rows = 0;
  for (const SequenceSpan& span : std::span(step.host_spans, step.sequences)) {
    most_rows = std::max(most_rows, span.rows);
  }
  const int most_queries = most_rows * (op.shape.heads / op.shape.kv_heads);
  const dim3 blocks(op.shape.kv_heads, ceil_div(most_queries, kBlockQueries), step.sequences);
  with_cache_type(op, [&]<int kDim, CacheFormat kFormat>() {
    static_assert(kStages * sizeof(Tile<kDim>) <= kPortableSharedBytes);
    launch(context, window_kernel<kDim, kFormat>, {blocks, dim3(kThreads), kStages * sizeof(Tile<kDim>)},
           step, op, far, score_scale(op.shape));
  });
}

}  // namespace bellows::cuda
