#pragma once

// Attention of a few queries over one split, by one block. The products are transposed, K Q' and V' P', so
// the queries take the tensor cores' narrow side. Warps share out the keys for the first and the dimensions
// for the second, so a query's arithmetic is the same however many others there are.

#include <cfloat>
#include <cmath>

#include "backend/cuda/attention/splits.h"
#include "backend/cuda/device_math.cuh"
#include "backend/ops/attention.h"

namespace bellows::cuda {

/// Consecutive rows of a sequence, and the keys of one key head that they read together.
struct Split {
  int first_row = 0;  // in the step
  int rows = 0;       // 1 if far
  int position = 0;   // of the first row
  int kv_head = 0;
  bool far = false;  // keys are entries of the row's selection, not positions
  int index = 0;     // among the far or the window splits of RowSplits
  int origin = 0;    // where the first tile starts
  int begin = 0;     // keys [begin, end) are read, and at least one
  int end = 0;
};

template <int kDim, int kQueryTiles>
class SplitAttention {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kQueries = 8 * kQueryTiles;
  static constexpr int kTileKeys = 16 * kWarps;
  static_assert(kSplitQuantum % kTileKeys == 0);

  struct alignas(16) Query {
    int begin;  // it sees keys [begin, end)
    int end;
    int partial;  // where its result goes, or -1 if it sees none of the split
  };

  /// Rows are padded by 16 bytes, so that eight of them cover all banks.
  struct Shared {
    Bf16 tile[kTileKeys][2 * kDim + 8];  // key, then value
    Bf16 queries[kQueries][kDim + 8];
    Bf16 weights[kQueryTiles][kTileKeys][8];
    float maxima[kQueries][kWarps];
    Query about[kQueries];
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes);

  /// Reads the page table and, if far, the selection.
  __device__ __forceinline__ SplitAttention(const StepView& step, const SequenceSpan& span,
                                            const AttentionOp& op, const Split& split)
      : step_(step),
        span_(span),
        op_(op),
        split_(split),
        group_(op.shape.heads / op.shape.kv_heads),
        query_tiles_(kQueryTiles == 1 ? 1 : ceil_div(split.rows * group_, 8)),
        first_(locate(split.origin)),
        next_(locate(split.origin + kTileKeys)) {}

  /// Brings the first two tiles to L2.
  __device__ __forceinline__ void prefetch() const {
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
#pragma unroll
      for (int column = 0; column < 2 * kDim; column += 8 * kPrefetchElements) {
        const int offset = column + lane() % 8 * kPrefetchElements;
        if (offset >= 2 * kDim) continue;
        prefetch_to_l2(first_.at[i] + offset);
        prefetch_to_l2(next_.at[i] + offset);
      }
    }
  }

  __device__ __forceinline__ void describe_queries(const Partials& partials) const {
    __syncthreads();  // the block's last split is done with shared memory
    const int query = static_cast<int>(threadIdx.x);
    if (query >= kQueries) return;
    const int row = query / group_;
    Query about{.begin = split_.begin, .end = split_.end};
    int slot = split_.index;
    if (!split_.far) {
      const int position = split_.position + row;
      const RowSplits splits(op_.shape, position);
      about = {.begin = max(split_.begin, op_.shape.window_start(position)),
               .end = min(split_.end, position + 1)};
      slot += splits.far_count - splits.window_first;
    }
    const bool sees_keys = row < split_.rows && about.begin < about.end;
    about.partial = sees_keys ? partials.index(split_.first_row + row, head_of(query), slot) : -1;
    shared().about[query] = about;
  }

  /// Follows describe_queries(). The next tile's keys, then its values, arrive while this one is in use.
  __device__ __forceinline__ void run(const Partials& partials, float scale) {
    copy_queries();
    copy_tile(first_, split_.origin, 0);
    copy_tile(first_, split_.origin, kDim);
    Sums sums;
    for (int start = split_.origin; start < split_.end; start += kTileKeys) {
      float scores[kQueryTiles][4];
      score(scores, start);
      weigh(sums, scores, scale);
      add_values(sums, start);
      if (start + 2 * kTileKeys < split_.end) next_ = locate(start + 2 * kTileKeys);
    }
    write(sums, partials);
  }

 private:
  static constexpr int kKeysPerThread = 4;
  static constexpr int kPrefetchElements = 32;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kWarpDimTiles = kDim / 16 / kWarps;
  static constexpr int kKeySteps = kTileKeys / 16;

  /// The cache rows of a tile that a thread helps to copy. Eight lanes share a row; a warp has its own 16
  /// keys.
  struct Rows {
    const Bf16* at[kKeysPerThread];
  };

  /// For query tile n, lane (g, t) has queries 8n + 2t and 8n + 2t + 1.
  struct Sums {
    float values[kQueryTiles][kWarpDimTiles][4] = {};
    float weights[kQueryTiles][4] = {};
    float maxima[kQueryTiles][2];

    __device__ __forceinline__ Sums() {
#pragma unroll
      for (auto& pair : maxima) pair[0] = pair[1] = -FLT_MAX;  // finite, so that hidden keys make no NaN
    }
  };

  static __device__ __forceinline__ Shared& shared() { return *dynamic_shared<Shared>(); }
  static __device__ int lane() { return static_cast<int>(threadIdx.x) % kWarp; }
  static __device__ int warp() { return static_cast<int>(threadIdx.x) / kWarp; }
  static __device__ int copied_key(int i) { return 16 * warp() + 4 * i + lane() / 8; }
  static __device__ int own_query(int tile, int column) { return 8 * tile + lane() % 4 * 2 + column; }
  [[nodiscard]] __device__ int head_of(int query) const { return split_.kv_head * group_ + query % group_; }

  template <typename Action>
  __device__ __forceinline__ void for_query_tiles(const Action& action) const {
#pragma unroll
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      if (tile < query_tiles_) action(tile);
    }
  }

  /// Keys outside the split get the address of one inside it.
  [[nodiscard]] __device__ __forceinline__ Rows locate(int start) const {
    const Stream stream = split_.far ? op_.cache.blocks : op_.cache.tokens;
    const int32_t* selected = op_.selected + static_cast<ptrdiff_t>(split_.first_row) * op_.shape.top_blocks;
    int keys[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      keys[i] = min(max(start + copied_key(i), split_.begin), split_.end - 1);
      if (split_.far) keys[i] = selected[keys[i]];
    }
    Rows rows;
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      rows.at[i] = step_.cache_row<Bf16>(span_, stream, keys[i]) + split_.kv_head * 2 * kDim;
    }
    return rows;
  }

  /// Copies keys or values as one group. Rows outside the split become zeros: a weight of 0 would not hide
  /// NaN.
  __device__ __forceinline__ void copy_tile(const Rows& rows, int start, int first_column) const {
    if (start < split_.end) {
#pragma unroll
      for (int i = 0; i < kKeysPerThread; ++i) {
        const int key = start + copied_key(i);
#pragma unroll
        for (int part = 0; part < kDim / 64; ++part) {
          const int column = first_column + part * 64 + lane() % 8 * 8;
          copy_async(&shared().tile[copied_key(i)][column], rows.at[i] + column,
                     key >= split_.begin && key < split_.end);
        }
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void copy_queries() const {
    for (int query = static_cast<int>(threadIdx.x) / 8; query < 8 * query_tiles_; query += kThreads / 8) {
      const int row = split_.first_row + min(query / group_, split_.rows - 1);
      const Bf16* source = op_.queries.row<Bf16>(row) + head_of(query) * kDim;
#pragma unroll
      for (int part = 0; part < kDim / 64; ++part) {
        const int column = part * 64 + lane() % 8 * 8;
        copy_async(&shared().queries[query][column], source + column);
      }
    }
  }

  /// Scores the warp's 16 keys, and posts each query's best.
  __device__ __forceinline__ void score(float (&scores)[kQueryTiles][4], int start) const {
    wait_for_copies<1>();
    __syncthreads();
    uint32_t keys[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(keys[step], &shared().tile[16 * warp() + lane() % 16][16 * step + lane() / 16 * 8]);
    }
    __syncwarp();
    copy_tile(next_, start + kTileKeys, 0);

    const int key = start + 16 * warp() + lane() / 4;
    for_query_tiles([&](int tile) {
      float chains[4][4] = {};  // independent sums hide the tensor cores' latency
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        uint32_t query[4];
        load_matrices(query, &shared().queries[8 * tile + lane() % 8][16 * step + lane() / 8 * 8]);
        mma_bf16(chains[step % 4], keys[step], query[0], query[1]);
        mma_bf16(chains[step % 4 + 1], keys[step + 1], query[2], query[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Query& query = shared().about[own_query(tile, i % 2)];
        const bool seen = key + i / 2 * 8 >= query.begin && key + i / 2 * 8 < query.end;
        const float score = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
        scores[tile][i] = seen ? score : -INFINITY;
      }
      // Even groups of lanes reduce the first query, and odd ones the second.
      const int column = lane() / 4 % 2;
      const float first = fmaxf(scores[tile][0], scores[tile][2]);
      const float second = fmaxf(scores[tile][1], scores[tile][3]);
      float best =
          fmaxf(column == 0 ? first : second, __shfl_xor_sync(kAllLanes, column == 0 ? second : first, 4));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 8));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 16));
      if (lane() < 8) shared().maxima[own_query(tile, column)][warp()] = best;
    });
  }

  /// Moves the sums to the new maxima, and posts the weights of the warp's keys.
  __device__ __forceinline__ void weigh(Sums& sums, const float (&scores)[kQueryTiles][4],
                                        float scale) const {
    __syncthreads();
    for_query_tiles([&](int tile) {
      float factors[2];
      float (&maxima)[2] = sums.maxima[tile];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const auto posted = load<float4>(shared().maxima[own_query(tile, column)]);
        const float best = fmaxf(fmaxf(fmaxf(posted.x, posted.y), fmaxf(posted.z, posted.w)), maxima[column]);
        factors[column] = exp2_fast((maxima[column] - best) * scale);
        maxima[column] = best;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store(&shared().weights[tile][16 * warp() + 8 * half + lane() / 4][lane() % 4 * 2],
              pack_bf16(exp2_fast((scores[tile][2 * half] - maxima[0]) * scale),
                        exp2_fast((scores[tile][2 * half + 1] - maxima[1]) * scale)));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums.weights[tile][i] *= factors[i % 2];
#pragma unroll
        for (auto& values : sums.values[tile]) values[i] *= factors[i % 2];
      }
    });
  }

  /// Adds the warp's dimensions of all the tile's values.
  __device__ __forceinline__ void add_values(Sums& sums, int start) const {
    wait_for_copies<1>();
    __syncthreads();
    uint32_t values[kKeySteps][kWarpDimTiles][4];
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int i = 0; i < kWarpDimTiles; ++i) {
        const int column = kDim + 16 * (warp() * kWarpDimTiles + i) + lane() / 8 % 2 * 8;
        load_matrices_transposed(values[step][i],
                                 &shared().tile[16 * step + lane() / 16 * 8 + lane() % 8][column]);
      }
    }
    __syncthreads();
    copy_tile(next_, start + kTileKeys, kDim);

    constexpr uint32_t kOnes = 0x3f803f80;
    const uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
    for_query_tiles([&](int tile) {
      uint32_t weights[kKeySteps / 2][4];
#pragma unroll
      for (int pair = 0; pair < kKeySteps / 2; ++pair) {
        load_matrices_transposed(weights[pair], shared().weights[tile][kWarp * pair + lane()]);
      }
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const uint32_t low = weights[step / 2][step % 2 * 2];
        const uint32_t high = weights[step / 2][step % 2 * 2 + 1];
#pragma unroll
        for (int i = 0; i < kWarpDimTiles; ++i) mma_bf16(sums.values[tile][i], values[step][i], low, high);
        mma_bf16(sums.weights[tile], ones, low, high);
      }
    });
  }

  __device__ __forceinline__ void write(const Sums& sums, const Partials& partials) const {
    for_query_tiles([&](int tile) {
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const int partial = shared().about[own_query(tile, column)].partial;
        if (partial < 0) continue;
        float* out =
            partials.values + static_cast<ptrdiff_t>(partial) * kDim + warp() * (kDim / kWarps) + lane() / 4;
#pragma unroll
        for (int i = 0; i < kWarpDimTiles; ++i) {
          out[16 * i] = sums.values[tile][i][column];
          out[16 * i + 8] = sums.values[tile][i][2 + column];
        }
        if (threadIdx.x < 4) {
          partials.weights[partial] = make_float2(sums.maxima[tile][column], sums.weights[tile][column]);
        }
      }
    });
  }

  const StepView& step_;
  const SequenceSpan& span_;
  const AttentionOp& op_;
  const Split& split_;
  int group_;  // query heads for each key head
  int query_tiles_;
  Rows first_;
  Rows next_;
};

}  // namespace bellows::cuda
