// Prompt rows, first phase: everything that does not depend on the state. A block takes one chunk of one key
// head, and the value heads that share it in turn. A thread holds one channel of all the chunk's tokens.
//
// Token t meets an earlier token j through sum(k_t k_j decay_{j+1} ... decay_t), over the channels. For a
// matrix product that must split into a factor for t and one for j, and the usual quotient of running
// products overflows when the decay has no lower bound. So the chunk is halved, again and again. At the level
// that parts j from t, j's factor is the decay from j to the cut and t's is the decay from the cut to t.
// Neither exceeds 1.

#include <cmath>

#include "backend/cuda/delta_rule/formulas.cuh"
#include "backend/cuda/delta_rule/heads.cuh"
#include "backend/cuda/delta_rule/kernels.h"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda::delta {
namespace {

constexpr int kLevels = 4;
constexpr int kHalf = kChunk / 2;
static_assert(kChunk == 1 << kLevels);

using Tokens = float[kChunk];

/// Level l cuts each run of 2^(l + 1) tokens in two. This is the i-th token that lies before its cut.
constexpr int early_token(int level, int i) { return i + (i >> level << level); }
constexpr int late_token(int level, int i) { return early_token(level, i) + (1 << level); }

/// Eight of the tokens in fp16, which has the range for unit vectors and more precision than bf16.
__device__ __forceinline__ uint4 pack_side(const Tokens& tokens, int level, bool late) {
  const auto pair = [&](int i) {
    const int shift = late ? 1 << level : 0;
    return pack_f16(tokens[early_token(level, i) + shift], tokens[early_token(level, i + 1) + shift]);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

template <int kRows>
__device__ __forceinline__ void write_row(TokenTile<kRows>& tile, int row, const Tokens& tokens) {
  const auto pair = [&](int t) { return pack_bf16(tokens[t], tokens[t + 1]); };
  store(tile.halves[0][row], uint4{pair(0), pair(2), pair(4), pair(6)});
  store(tile.halves[1][row], uint4{pair(8), pair(10), pair(12), pair(14)});
}

/// For each channel, eight tokens, decayed from or to their cut.
template <int kDim>
struct Level {
  uint4 late_keys[kDim];
  uint4 late_queries[kDim];
  uint4 early_keys[kDim];
};

template <int kDim>
struct alignas(16) Shared {
  // Rows are padded to spread them over the banks.
  union {
    float unscaled[2][kChunk][kDim + 4];  // q and k, until their norms are known
    Level<kDim> levels[kLevels];
  };
  Bf16 decay_input[kChunk][kMaxDecayRank + 32];
  float decay_sums[kDim][kChunk + 4];
  float scales[2][kChunk];
  float own_scores[kChunk];         // q_t k_t
  float scores[2][kChunk][kChunk];  // [Query or Key][t][j], for j < t
};

/// Where a chunk lies. Its tokens outside the span get a decay of 1 and a beta of 0, and so change nothing.
struct Place {
  SequenceSpan span;
  int first = 0;  // the span's first row, counted in tokens from the chunk's start

  __device__ Place(const StepView& step, int number) : span(step.spans[0]) {
    for (int sequence = 1; number >= chunk_count(span); ++sequence) {
      number -= chunk_count(span);
      span = step.spans[sequence];
    }
    first = span.position % kChunk - number * kChunk;
  }

  [[nodiscard]] __device__ bool has(int token) const {
    return static_cast<unsigned>(token - first) < static_cast<unsigned>(span.rows);
  }
  [[nodiscard]] __device__ int row(int token) const { return span.first_row + token - first; }
};

template <int kDim>
class PrepareBlock {
 public:
  __device__ PrepareBlock(const StepView& step, const DeltaRuleOp& op, const Slab& slab)
      : step_(step), op_(op), slab_(slab) {}

  __device__ __forceinline__ void run() {
    const int group = op_.shape.value_heads / op_.shape.key_heads;
    const int first_head = key_head_ * group;
    const Inputs query_inputs = fetch_inputs(Heads{key_head_}.conv(op_.shape, Query));
    const Inputs key_inputs = fetch_inputs(Heads{key_head_}.conv(op_.shape, Key));
    stage_decay_input();
    query_inputs.convolve_into(queries_);
    key_inputs.convolve_into(keys_);
    normalise();
#pragma unroll 1
    for (int head = first_head; head < first_head + group; ++head) prepare_head(head);
  }

 private:
  static constexpr int kWarps = kDim / kWarp;

  struct Inputs {
    float4 taps;
    float values[kHistory + kChunk];

    __device__ __forceinline__ void convolve_into(Tokens& out) const {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        out[t] = silu(dot(taps, {values[t], values[t + 1], values[t + 2], values[t + 3]}));
      }
    }
  };

  /// A column of the chunk's last kCount projected rows, with zeros outside the span.
  template <int kCount>
  __device__ __forceinline__ void fetch_column(float (&values)[kCount], int column) const {
    constexpr int kFirst = kChunk - kCount;
    const float* next = op_.projected.row(place_.row(kFirst)) + column;
#pragma unroll
    for (int i = 0; i < kCount; ++i, next += op_.projected.stride())
      values[i] = place_.has(kFirst + i) ? *next : 0.0F;
  }

  __device__ __forceinline__ Inputs fetch_inputs(int head) const {
    const int column = head * kDim + channel_;
    Inputs inputs;
    inputs.taps = load<float4>(op_.weights.conv + column * DeltaShape::kConvTaps);
    fetch_column(inputs.values, column);
    if (place_.first <= -kHistory) return inputs;

    const float* ring = step_.cache_row<float>(place_.span, op_.cache.conv, head);
#pragma unroll 1
    for (int back = 1; back <= min(kHistory, place_.span.position); ++back) {
      const float earlier = ring[(place_.span.position - back) % op_.cache.conv_ring() * kDim + channel_];
#pragma unroll
      for (int i = 0; i < kHistory + kChunk; ++i) {
        inputs.values[i] = i - kHistory == place_.first - back ? earlier : inputs.values[i];
      }
    }
    return inputs;
  }

  /// Rounds to bf16, with zeros past the rank.
  __device__ __forceinline__ void stage_decay_input() {
    constexpr int kLanes = kMaxDecayRank / 4;
    const int column = channel_ % kLanes * 4;
#pragma unroll
    for (int first = 0; first < kChunk; first += kDim / kLanes) {
      const int token = first + channel_ / kLanes;
      float4 input = {};
      if (place_.has(token) && column < op_.shape.decay_rank) {
        input = load<float4>(op_.projected.row(place_.row(token)) + op_.shape.decay_column() + column);
      }
      store(&shared_.decay_input[token][column],
            uint2{pack_bf16(input.x, input.y), pack_bf16(input.z, input.w)});
    }
  }

  __device__ __forceinline__ void normalise() {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      shared_.unscaled[Query][t][channel_] = queries_[t];
      shared_.unscaled[Key][t][channel_] = keys_[t];
    }
    __syncthreads();
    measure_tokens();
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      queries_[t] *= shared_.scales[Query][t];
      keys_[t] *= shared_.scales[Key][t];
    }
  }

  __device__ __forceinline__ void measure_tokens() {
    constexpr int kLanes = kDim / kChunk;
    const int token = channel_ / kLanes;
    float qq = 0;
    float kk = 0;
    float qk = 0;
#pragma unroll
    for (int first = 0; first < kDim; first += 4 * kLanes) {
      const auto q = load<float4>(&shared_.unscaled[Query][token][first + channel_ % kLanes * 4]);
      const auto k = load<float4>(&shared_.unscaled[Key][token][first + channel_ % kLanes * 4]);
      qq = add_dot(qq, q, q);
      kk = add_dot(kk, k, k);
      qk = add_dot(qk, q, k);
    }
    const float for_query = query_scale<kDim>(warp_sum<kLanes>(qq));
    const float for_key = key_scale(warp_sum<kLanes>(kk));
    qk = warp_sum<kLanes>(qk);
    if (channel_ % kLanes != 0) return;
    shared_.scales[Query][token] = for_query;
    shared_.scales[Key][token] = for_key;
    shared_.own_scores[token] = qk * for_query * for_key;
  }

  __device__ __forceinline__ void prepare_head(int head) {
    Chunk<kDim>& chunk = *slab_.chunk<kDim>(head, number_);
    const int token = lane_ % kChunk;
    const float beta_input =
        place_.has(token) ? op_.projected.row(place_.row(token))[op_.shape.beta_column() + head] : -INFINITY;
    const Inputs value_inputs = fetch_inputs(Heads{key_head_, head}.conv(op_.shape, Value));
    const bool by_channel = op_.shape.channel_decay();
    const float bias = op_.weights.decay_bias[by_channel ? head * kDim + channel_ : head];
    const float rate = op_.weights.decay_rate[head];
    if (by_channel) multiply_decay_up(head);
    Tokens tokens;
    value_inputs.convolve_into(tokens);
    write_row(chunk.values, channel_, tokens);

    compute_decays(head, bias, rate, tokens);
    spread_decays(tokens, chunk);
    __syncthreads();
    for (int level = warp_; level < kLevels; level += kWarps) score_level(level);
    __syncthreads();
    if (warp_ == head % kWarps) solve(sigmoid(beta_input), chunk);
  }

  /// A warp multiplies its own 32 channels. Both operands permute k alike, so that a lane reads 16 bytes at
  /// once.
  __device__ __forceinline__ void multiply_decay_up(int head) {
    const int rank = op_.shape.decay_rank;
    const int channel = warp_ * kWarp + lane_ / 4;
    const Bf16* up = static_cast<const Bf16*>(op_.weights.decay_up) + (head * kDim + channel) * rank;
    constexpr int kSteps = kMaxDecayRank / 32;
    uint4 weights[kSteps][kWarp / 8];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = min(step * 32 + lane_ % 4 * 8, rank - 8);  // past the rank, the input is zero
#pragma unroll
      for (int i = 0; i < kWarp / 8; ++i) weights[step][i] = load<uint4>(up + (i * 8 * rank + column));
    }
    __syncwarp();  // keeps all loads ahead of the first use

    float sums[2][2][4] = {};  // by 16 channels and 8 tokens
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto input =
            load<uint4>(&shared_.decay_input[half * kHalf + lane_ / 4][step * 32 + lane_ % 4 * 8]);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          const uint4& top = weights[step][2 * tile];
          const uint4& bottom = weights[step][2 * tile + 1];
          mma_bf16(sums[tile][half], {top.x, bottom.x, top.y, bottom.y}, input.x, input.y);
          mma_bf16(sums[tile][half], {top.z, bottom.z, top.w, bottom.w}, input.z, input.w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kWarp / 8; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* pair = &sums[i / 2][half][i % 2 * 2];
        store(&shared_.decay_sums[channel + 8 * i][half * kHalf + lane_ % 4 * 2], float2{pair[0], pair[1]});
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void compute_decays(int head, float bias, float rate, Tokens& decays) const {
    if (op_.shape.channel_decay()) {
#pragma unroll
      for (int t = 0; t < kChunk; ++t) decays[t] = shared_.decay_sums[channel_][t];
    } else {
      fetch_column(decays, op_.shape.decay_column() + head);
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float factor = decay_factor(decays[t] + bias, rate);
      decays[t] = place_.has(t) ? factor : 1.0F;
    }
  }

  /// Joins runs of 1, 2, 4 and 8 tokens in pairs. Throughout, keys_in and queries are decayed from the start
  /// of their run, keys_out to its end, and a run's first entry in `decays` is the decay over all of it.
  __device__ __forceinline__ void spread_decays(Tokens& decays, Chunk<kDim>& chunk) {
    Tokens keys_in;
    Tokens queries;
    Tokens keys_out;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      keys_in[t] = keys_[t] * decays[t];
      queries[t] = queries_[t] * decays[t];
      keys_out[t] = keys_[t];
    }
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Level<kDim>& factors = shared_.levels[level];
      factors.late_keys[channel_] = pack_side(keys_in, level, /*late=*/true);
      factors.late_queries[channel_] = pack_side(queries, level, /*late=*/true);
      factors.early_keys[channel_] = pack_side(keys_out, level, /*late=*/false);
      const int run = 1 << level;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const int start = early_token(level, i) / run * run;
        keys_in[late_token(level, i)] *= decays[start];
        queries[late_token(level, i)] *= decays[start];
        keys_out[early_token(level, i)] *= decays[start + run];
        if (i % run == run - 1) decays[start] *= decays[start + run];
      }
    }
    write_row(chunk.keys_in, channel_, keys_in);
    write_row(chunk.queries, channel_, queries);
    write_row(chunk.keys_out, channel_, keys_out);
    chunk.decay[channel_] = decays[0];
  }

  /// Multiplies the level's late keys and queries by its early keys, and keeps the pairs that share a cut.
  __device__ __forceinline__ void score_level(int level) {
    const Level<kDim>& factors = shared_.levels[level];
    const uint4* late =
        (lane_ / 8 % 2 == 0 ? factors.late_keys : factors.late_queries) + lane_ / 16 * 8 + lane_ % 8;
    float sums[2][4] = {};
#pragma unroll
    for (int first = 0; first < kDim; first += 32) {
      uint32_t early[4];
      load_matrices_transposed(early, &factors.early_keys[first + lane_]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t both[4];
        load_matrices_transposed(both, late + first + 16 * half);
        mma_f16(sums[half], both, early[2 * half], early[2 * half + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane_ / 4;
      const int column = lane_ % 4 * 2 + i;
      if (row >> level != column >> level) continue;
      shared_.scores[Key][late_token(level, row)][early_token(level, column)] = sums[0][i] + sums[1][i];
      shared_.scores[Query][late_token(level, row)][early_token(level, column)] =
          sums[0][2 + i] + sums[1][2 + i];
    }
  }

  /// Lane j finds how token j's error reaches each later u, by forward substitution, which stays accurate
  /// where a series for the inverse would not. Lane 16 + j gathers how u_j reaches each output.
  __device__ __forceinline__ void solve(float own_beta, Chunk<kDim>& chunk) const {
    const int source = lane_ % kChunk;
    Tokens reach;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float error = t == source ? 1.0F : 0.0F;
#pragma unroll
      for (int j = 0; j < t; ++j) error = fmaf(-shared_.scores[Key][t][j], reach[j], error);
      reach[t] = __shfl_sync(kAllLanes, own_beta, t) * error;
    }
    if (lane_ >= kChunk) {
      const float own_score = shared_.own_scores[source];
#pragma unroll
      for (int t = 0; t < kChunk; ++t) {
        reach[t] = t > source ? shared_.scores[Query][t][source] : t == source ? own_score : 0.0F;
      }
    }
    write_row(lane_ < kChunk ? chunk.solver : chunk.readout, source, reach);
#pragma unroll
    for (float& share : reach) share = bf16_remainder(share);
    if (lane_ < kChunk) write_row(chunk.solver_remainder, source, reach);
  }

  const StepView& step_;
  const DeltaRuleOp& op_;
  const Slab& slab_;
  Shared<kDim>& shared_ = *dynamic_shared<Shared<kDim>>();
  const int key_head_ = static_cast<int>(blockIdx.x);
  const int number_ = slab_.first + static_cast<int>(blockIdx.y);
  const Place place_{step_, number_};
  const int channel_ = static_cast<int>(threadIdx.x);
  const int warp_ = channel_ / kWarp;
  const int lane_ = channel_ % kWarp;
  Tokens queries_;
  Tokens keys_;
};

template <int kDim>
__global__ void __launch_bounds__(kDim, 384 / kDim)
    delta_prepare_kernel(StepView step, DeltaRuleOp op, Slab slab) {
  wait_for_predecessor();
  PrepareBlock<kDim>(step, op, slab).run();
}

}  // namespace

void prepare_chunks(const Context& context, const StepView& step, const DeltaRuleOp& op, const Slab& slab) {
  with_head_dim(op.shape, [&](auto dim) {
    constexpr int kDim = dim();
    const Grid grid{dim3(op.shape.key_heads, slab.count), dim3(kDim), sizeof(Shared<kDim>)};
    launch(context, delta_prepare_kernel<kDim>, grid, step, op, slab);
  });
}

}  // namespace bellows::cuda::delta
