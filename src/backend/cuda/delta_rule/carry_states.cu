// Prompt rows, second phase: a block takes one sequence's value head through its chunks. Each warp keeps 16
// value channels of the fp32 state as mma sums, which have the layout of an mma's first operand, so the
// recurrence never leaves its registers. The warps meet only for the output norm.

#include "backend/cuda/delta_rule/formulas.cuh"
#include "backend/cuda/delta_rule/kernels.h"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda::delta {
namespace {

constexpr int kStages = 4;

template <int kDim>
constexpr int kThreads = 2 * kDim;

template <int kDim>
using Outputs = float[kChunk][kDim + 4];  // padded to spread tokens over the banks

template <int kDim>
struct Shared {
  Chunk<kDim> stages[kStages];
  Outputs<kDim> outputs[2];
};
static_assert(sizeof(Shared<128>) <= kPortableSharedBytes);

/// A warp's 16 x 16 matrix as the sum of kTerms bf16 ones, each the first operand of an mma.
template <int kTerms>
struct Rounded {
  uint32_t terms[kTerms][4];
};

/// A warp's 16 x 16 fp32 matrix, as the sums of two mma.
struct Square {
  float halves[2][4] = {};

  template <int kTerms>
  __device__ __forceinline__ Rounded<kTerms> rounded() const {
    Rounded<kTerms> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &halves[i / 2][i % 2 * 2];
      result.terms[0][i] = pack_bf16(pair[0], pair[1]);
      if constexpr (kTerms == 2)
        result.terms[1][i] = pack_bf16(bf16_remainder(pair[0]), bf16_remainder(pair[1]));
    }
    return result;
  }

  /// Adds `left` times the 16 rows of a TokenTile that `rows` names.
  template <int kTerms>
  __device__ __forceinline__ void add_product(const Rounded<kTerms>& left, const void* rows) {
    uint32_t right[4];
    load_matrices_transposed(right, rows);
    add_terms(left, right);
  }

  /// The same with those rows transposed.
  template <int kTerms>
  __device__ __forceinline__ void add_transposed_product(const Rounded<kTerms>& left, const void* rows) {
    uint32_t right[4];
    load_matrices(right, rows);
    add_terms(left, {right[0], right[2], right[1], right[3]});
  }

 private:
  template <int kTerms>
  __device__ __forceinline__ void add_terms(const Rounded<kTerms>& left, const uint32_t (&right)[4]) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      mma_bf16(halves[0], left.terms[term], right[0], right[1]);
      mma_bf16(halves[1], left.terms[term], right[2], right[3]);
    }
  }
};

/// A warp's 16 value channels of S.
template <int kDim>
class StateRows {
 public:
  __device__ void read(const float* state) {
    each_pair([&](float* pair, int value, int key) {
      const auto stored = load<float2>(state + value * kDim + key);
      pair[0] = stored.x;
      pair[1] = stored.y;
    });
  }

  __device__ void write(float* state) {
    each_pair([&](float* pair, int value, int key) {
      store(state + value * kDim + key, float2{pair[0], pair[1]});
    });
  }

  /// The three formulas at Chunk.
  __device__ __forceinline__ void advance(const Chunk<kDim>& chunk, Outputs<kDim>& outputs) {
    Square known;
    Square output;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Rounded<1> state = squares_[square].template rounded<1>();
      known.add_product(state, rows(chunk.keys_in, 16 * square));
      output.add_product(state, rows(chunk.queries, 16 * square));
    }
    each_pair([&](float* pair, int /*value*/, int key) {
      const auto decay = load<float2>(chunk.decay + key);
      pair[0] *= decay.x;
      pair[1] *= decay.y;
    });

    // Where keys repeat, each u all but cancels the ones before, and their rounding errors would remain.
    const Rounded<2> u = correct(chunk, known).template rounded<2>();
    output.add_product(u, rows(chunk.readout, 0));
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      squares_[square].add_transposed_product(u, rows(chunk.keys_out, 16 * square));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      outputs[i / 4 * 8 + lane_ % 4 * 2 + i % 2][first_value_ + i / 2 % 2 * 8 + lane_ / 4] =
          output.halves[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kSquares = kDim / 16;

  /// U = (values - known) solver
  __device__ __forceinline__ Square correct(const Chunk<kDim>& chunk, const Square& known) const {
    uint32_t values[4];
    load_matrices(values, rows(chunk.values, first_value_));
    Rounded<1> errors;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &known.halves[i / 2][i % 2 * 2];
      errors.terms[0][i] = pack_bf16(low_bf16(values[i]) - pair[0], high_bf16(values[i]) - pair[1]);
    }
    Square u;
    u.add_product(errors, rows(chunk.solver, 0));
    u.add_product(errors, rows(chunk.solver_remainder, 0));
    return u;
  }

  /// What this lane passes to load_matrices for 16 rows of a tile.
  template <int kRows>
  __device__ __forceinline__ const void* rows(const TokenTile<kRows>& tile, int first) const {
    return tile.halves[lane_ / 16][first + lane_ % 16];
  }

  template <typename Visit>
  __device__ __forceinline__ void each_pair(const Visit& visit) {
#pragma unroll
    for (int eighth = 0; eighth < 2 * kSquares; ++eighth) {
      float* sums = squares_[eighth / 2].halves[eighth % 2];
      visit(sums, first_value_ + lane_ / 4, eighth * 8 + lane_ % 4 * 2);
      visit(sums + 2, first_value_ + lane_ / 4 + 8, eighth * 8 + lane_ % 4 * 2);
    }
  }

  Square squares_[kSquares];
  int lane_ = static_cast<int>(threadIdx.x) % kWarp;
  int first_value_ = static_cast<int>(threadIdx.x) / kWarp * 16;
};

/// Norms and gates a chunk's outputs. A thread has eight channels of one token.
template <int kDim>
class OutputWriter {
 public:
  __device__ OutputWriter(const DeltaRuleOp& op, const SequenceSpan& span, int head)
      : op_(op), span_(span), head_(head) {
#pragma unroll
    for (int half = 0; half < 2; ++half) norm_[half] = load<float4>(op.weights.norm + column(half));
  }

  /// Turns to the span's chunk `index`, and fetches its gates while the recurrence runs.
  __device__ __forceinline__ void begin(int index) {
    const int row = index * kChunk + token_ - span_.position % kChunk;
    row_ = row >= 0 && row < span_.rows ? span_.first_row + row : -1;
    if (row_ < 0) return;
    const float* gates = op_.projected.row(row_) + op_.shape.gate_column() + head_ * kDim;
#pragma unroll
    for (int half = 0; half < 2; ++half) gate_[half] = load<float4>(gates + column(half));
  }

  __device__ __forceinline__ void finish(const Outputs<kDim>& outputs) const {
    const float4 output[] = {load<float4>(&outputs[token_][column(0)]),
                             load<float4>(&outputs[token_][column(1)])};
    const float squares = warp_sum<kLanes>(dot(output[0], output[0]) + dot(output[1], output[1]));
    const float scale = output_scale<kDim>(squares, op_.shape.norm_eps);
    if (row_ < 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store(op_.out.row<Bf16>(row_) + head_ * kDim + column(half),
            gated_output(output[half], scale, norm_[half], gate_[half]));
    }
  }

 private:
  static constexpr int kLanes = kThreads<kDim> / kChunk;

  static __device__ int column(int half) {
    return (half * kLanes + static_cast<int>(threadIdx.x) % kLanes) * 4;
  }

  const DeltaRuleOp& op_;
  const SequenceSpan& span_;
  int head_;
  int token_ = static_cast<int>(threadIdx.x) / kLanes;
  int row_ = -1;
  float4 norm_[2];
  float4 gate_[2] = {};
};

template <int kDim>
__device__ __forceinline__ void copy_chunk(Chunk<kDim>& shared, const Chunk<kDim>& global) {
  constexpr int kPieces = sizeof(Chunk<kDim>) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads<kDim>) {
    const int piece = first + static_cast<int>(threadIdx.x);
    if (piece >= kPieces) break;
    copy_async(reinterpret_cast<uint4*>(&shared) + piece, reinterpret_cast<const uint4*>(&global) + piece);
  }
}

/// Keeps the convolution's last inputs. By now the first phase has read the ones that they replace.
template <int kDim>
__device__ void write_history(const StepView& step, const DeltaRuleOp& op, const SequenceSpan& span,
                              int head) {
  const int row = span.rows - 1 - static_cast<int>(threadIdx.x) / (kDim / 4);
  const int column = static_cast<int>(threadIdx.x) % (kDim / 4) * 4;
  if (row < max(span.rows - kHistory, 0)) return;
  for (int part = 0; part < kParts; ++part) {
    if (!keeps_history(op.shape, part, head)) continue;
    const int source = conv_head(op.shape, part, head);
    float* ring = step.cache_row<float>(span, op.cache.conv, source);
    store(ring + (span.position + row) % op.cache.conv_ring() * kDim + column,
          load<float4>(op.projected.row(span.first_row + row) + source * kDim + column));
  }
}

template <int kDim>
__global__ void __launch_bounds__(kThreads<kDim>)
    delta_carry_kernel(StepView step, DeltaRuleOp op, Slab slab) {
  wait_for_predecessor();
  const int head = static_cast<int>(blockIdx.x);
  const SequenceSpan span = step.spans[blockIdx.y];
  int before = 0;  // chunks of earlier spans
  for (unsigned sequence = 0; sequence < blockIdx.y; ++sequence) before += chunk_count(step.spans[sequence]);
  const int begin = max(slab.first - before, 0);
  const int end = min(slab.first + slab.count - before, chunk_count(span));
  if (begin >= end) return;

  Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
  const auto fetch = [&](int index) {
    if (index < end) copy_chunk(shared.stages[index % kStages], *slab.chunk<kDim>(head, before + index));
    commit_copies();
  };
  for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(begin + ahead);

  float* stored = step.cache_row<float>(span, op.cache.state, head);
  StateRows<kDim> state;
  if (span.position > 0 || begin > 0) state.read(stored);
  OutputWriter<kDim> writer(op, span, head);

  // Outputs are written one turn late, so that a turn needs only one barrier.
  for (int index = begin;; ++index) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(index + kStages - 1);
    if (index > begin) writer.finish(shared.outputs[(index - 1) % 2]);
    if (index == end) break;
    writer.begin(index);
    state.advance(shared.stages[index % kStages], shared.outputs[index % 2]);
  }
  state.write(stored);
  if (end == chunk_count(span)) write_history<kDim>(step, op, span, head);
}

}  // namespace

void carry_states(const Context& context, const StepView& step, const DeltaRuleOp& op, const Slab& slab) {
  with_head_dim(op.shape, [&](auto dim) {
    constexpr int kDim = dim();
    const Grid grid{dim3(op.shape.value_heads, step.sequences), dim3(kThreads<kDim>), sizeof(Shared<kDim>)};
    launch(context, delta_carry_kernel<kDim>, grid, step, op, slab);
  });
}

}  // namespace bellows::cuda::delta
