// Prompt rows, second phase: a block takes one sequence's value head through its chunks. Each carrier warp
// keeps 16 value channels of the fp32 state as mma sums, which have the layout of an mma's first operand, so
// the recurrence never leaves its registers. Beside them, porter warps fetch later chunks and write the
// outputs of the chunk before. All meet once for each chunk.

#include "backend/cuda/delta_rule/formulas.cuh"
#include "backend/cuda/delta_rule/heads.cuh"
#include "backend/cuda/delta_rule/kernels.h"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda::delta {
namespace {

constexpr int kStages = 4;

template <int kDim>
constexpr int kCarriers = 2 * kDim;
template <int kDim>
constexpr int kPorters = kDim;
template <int kDim>
constexpr int kThreads = kCarriers<kDim> + kPorters<kDim>;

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
    state += own_offset();
    each_pair([&](float* pair, int value, int key) {
      const auto stored = load<float2>(state + value * kDim + key);
      pair[0] = stored.x;
      pair[1] = stored.y;
    });
  }

  __device__ void write(float* state) {
    state += own_offset();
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
      const auto decay = load<float2>(chunk.decay + lane_ % 4 * 2 + key);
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

  __device__ int own_offset() const { return (first_value_ + lane_ / 4) * kDim + lane_ % 4 * 2; }

  /// `value` and `key` are counted from the lane's first.
  template <typename Visit>
  __device__ __forceinline__ void each_pair(const Visit& visit) {
#pragma unroll
    for (int eighth = 0; eighth < 2 * kSquares; ++eighth) {
      float* sums = squares_[eighth / 2].halves[eighth % 2];
      visit(sums, 0, eighth * 8);
      visit(sums + 2, 8, eighth * 8);
    }
  }

  Square squares_[kSquares];
  int lane_ = static_cast<int>(threadIdx.x) % kWarp;
  int first_value_ = static_cast<int>(threadIdx.x) / kWarp * 16;
};

/// A block's share of the slab: chunks `begin` to `end` - 1, counted within its span.
struct Journey {
  SequenceSpan span;
  Heads heads = block_heads();
  int before = 0;  // chunks of earlier spans
  int begin = 0;
  int end = 0;

  __device__ Journey(const StepView& step, const Slab& slab) : span(step.spans[blockIdx.z]) {
    for (unsigned sequence = 0; sequence < blockIdx.z; ++sequence)
      before += chunk_count(step.spans[sequence]);
    begin = max(slab.first - before, 0);
    end = min(slab.first + slab.count - before, chunk_count(span));
  }
};

template <int kDim>
__device__ __forceinline__ void meet() {
  sync_threads(1, kThreads<kDim>);
}

template <int kDim>
__device__ __forceinline__ void carry(const StepView& step, const DeltaRuleOp& op, const Journey& journey) {
  Shared<kDim>& shared = *dynamic_shared<Shared<kDim>>();
  auto* stored = step.cache_row<float>(journey.span, op.cache.state, journey.heads.value);
  StateRows<kDim> state;
  if (journey.span.position > 0 || journey.begin > 0) state.read(stored);
  meet<kDim>();
#pragma unroll 1
  for (unsigned index = journey.begin; index < static_cast<unsigned>(journey.end); ++index) {
    state.advance(shared.stages[index % kStages], shared.outputs[index % 2]);
    meet<kDim>();
  }
  state.write(stored);
}

/// In the outputs, a porter has 16 channels of one token.
template <int kDim>
class Porter {
 public:
  __device__ Porter(const DeltaRuleOp& op, const Slab& slab, const Journey& journey)
      : op_(op), slab_(slab), journey_(journey) {}

  __device__ __forceinline__ void run() {
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch_chunk(journey_.begin + ahead);
    const Channels norm = fetch_channels(op_.weights.norm);
    Channels gates = {};
#pragma unroll 1
    for (int index = journey_.begin; index <= journey_.end; ++index) {
      wait_for_copies<kStages - 2>();
      meet<kDim>();
      fetch_chunk(index + kStages - 1);
      const Channels next_gates = fetch_gates(index);
      if (index > journey_.begin) write_outputs(index - 1, norm, gates);
      gates = next_gates;
    }
  }

  /// Keeps the convolution's last inputs. By now the first phase has read the ones that they replace.
  __device__ void write_history(const StepView& step) const {
    const SequenceSpan& span = journey_.span;
    const int row = span.rows - 1 - thread_ / (kDim / 4);
    const int column = thread_ % (kDim / 4) * 4;
    if (row < max(span.rows - kHistory, 0)) return;
    for (int part = 0; part < kParts; ++part) {
      if (!keeps_history(part)) continue;
      const int head = journey_.heads.conv(op_.shape, part);
      auto* ring = step.cache_row<float>(span, op_.cache.conv, head);
      store(ring + (span.position + row) % op_.cache.conv_ring() * kDim + column,
            load<float4>(op_.projected.row(span.first_row + row) + head * kDim + column));
    }
  }

 private:
  static constexpr int kLanes = kPorters<kDim> / kChunk;
  static constexpr int kQuads = 4;

  struct Channels {
    float4 quads[kQuads];
  };

  __device__ __forceinline__ void fetch_chunk(int index) const {
    constexpr int kPieces = sizeof(Chunk<kDim>) / sizeof(uint4);
    if (index < journey_.end) {
      auto* to = reinterpret_cast<uint4*>(&shared_.stages[index % kStages]) + thread_;
      const auto* from =
          reinterpret_cast<uint4*>(slab_.chunk<kDim>(journey_.heads.value, journey_.before + index)) +
          thread_;
#pragma unroll
      for (int first = 0; first < kPieces; first += kPorters<kDim>) {
        if (kPieces % kPorters<kDim> == 0 || first + thread_ < kPieces) copy_async(to + first, from + first);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ Channels fetch_channels(const float* head) const {
    Channels channels;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) channels.quads[i] = load<float4>(head + first_column_ + i * 4 * kLanes);
    return channels;
  }

  /// A token outside the span gets the nearest row's.
  __device__ __forceinline__ Channels fetch_gates(int index) const {
    const int row = journey_.span.first_row + min(max(row_in_span(index), 0), journey_.span.rows - 1);
    return fetch_channels(op_.projected.row(row) + (op_.shape.gate_column() + journey_.heads.value * kDim));
  }

  __device__ __forceinline__ void write_outputs(int index, const Channels& norm,
                                                const Channels& gates) const {
    Channels outputs = fetch_channels(shared_.outputs[index % 2][token_]);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      squares += dot(outputs.quads[i], outputs.quads[i]);
      outputs.quads[i] = outputs.quads[i] * output_factors(norm.quads[i], gates.quads[i]);
    }
    const float scale = output_scale<kDim>(warp_sum<kLanes>(squares), op_.shape.norm_eps);
    const int row = row_in_span(index);
    if (row < 0 || row >= journey_.span.rows) return;
    Bf16* out =
        op_.out.row<Bf16>(journey_.span.first_row + row) + (journey_.heads.value * kDim + first_column_);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) store_bf16(out + i * 4 * kLanes, scale * outputs.quads[i]);
  }

  __device__ int row_in_span(int index) const {
    return index * kChunk + token_ - journey_.span.position % kChunk;
  }

  const DeltaRuleOp& op_;
  const Slab& slab_;
  const Journey& journey_;
  Shared<kDim>& shared_ = *dynamic_shared<Shared<kDim>>();
  const int thread_ = static_cast<int>(threadIdx.x) - kCarriers<kDim>;
  const int token_ = thread_ / kLanes;
  const int first_column_ = thread_ % kLanes * 4;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads<kDim>, 1)
    delta_carry_kernel(StepView step, DeltaRuleOp op, Slab slab) {
  wait_for_predecessor();
  const Journey journey(step, slab);
  if (journey.begin >= journey.end) return;
  if (threadIdx.x < kCarriers<kDim>) {
    carry<kDim>(step, op, journey);
  } else {
    Porter<kDim> porter(op, slab, journey);
    porter.run();
    if (journey.end == chunk_count(journey.span)) porter.write_history(step);
  }
}

}  // namespace

void carry_states(const Context& context, const StepView& step, const DeltaRuleOp& op, const Slab& slab) {
  with_head_dim(op.shape, [&](auto dim) {
    constexpr int kDim = dim();
    const Grid grid{head_blocks(op.shape, step.sequences), dim3(kThreads<kDim>), sizeof(Shared<kDim>)};
    launch(context, delta_carry_kernel<kDim>, grid, step, op, slab);
  });
}

}  // namespace bellows::cuda::delta
