// The mHC boundary, with each row cut into slices so that even a single row spreads over many
// multiprocessors.
//
// As written, it needs two reductions over the row, one after the other: the coefficients, and then the norm
// of the input that they select. But |sum_i c_i H_i|^2 = c^T G c for the streams' Gram matrix G, so one round
// of partial sums gives both. They pass from one kernel to a second or, with few rows on capability 9.0,
// between the blocks of a cluster. Either way gives the same bits.

#include <algorithm>

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/float4.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/residual/hyper_connection.h"
#include "backend/cuda/residual/scratch.h"

namespace bellows::cuda {
namespace {

constexpr int kStreams = ResidualShape::kHyperStreams;
constexpr int kCoefficients = ResidualShape::kHyperCoefficients;
constexpr int kThreads = kSliceColumns / 4;
constexpr int kMaxBlockRows = 16;
constexpr int kMaxSlices = kMaxWidth / kSliceColumns;

struct Mix {
  float streams[kStreams][kStreams];  // [to, from]
  float increment[kStreams];
};

__device__ void normalise(float& a, float& b, float& c, float& d) {
  const float factor = __fdividef(1.0F, fmaxf((a + b) + (c + d), 1e-9F));
  // Never fused with the next sum, so that every copy of this code rounds alike.
  a = __fmul_rn(a, factor);
  b = __fmul_rn(b, factor);
  c = __fmul_rn(c, factor);
  d = __fmul_rn(d, factor);
}

__device__ Mix make_mix(const float* coefficients, int sinkhorn_rounds) {
  Mix mix;
  auto& m = mix.streams;
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    mix.increment[i] = coefficients[kStreams + i];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      m[i][j] = coefficients[(2 + i) * kStreams + j];
      largest = fmaxf(largest, m[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i) {
    m[i / kStreams][i % kStreams] = __expf(m[i / kStreams][i % kStreams] - largest);
  }
  for (int round = 0; round < sinkhorn_rounds; ++round) {
#pragma unroll
    for (auto& row : m) normalise(row[0], row[1], row[2], row[3]);
#pragma unroll
    for (int j = 0; j < kStreams; ++j) normalise(m[0][j], m[1][j], m[2][j], m[3][j]);
  }
  return mix;
}

/// Sums each of the first 32 values over the warp, halving the values that a lane holds at each exchange.
/// Lane l returns the sum of value l.
__device__ __forceinline__ float transposed_sum(float (&values)[kHyperSums], int lane) {
#pragma unroll
  for (int half = kWarp / 2; half > 0; half /= 2) {
    const bool upper = (lane & half) != 0;
#pragma unroll
    for (int i = 0; i < kWarp / 2; ++i) {
      if (i >= half) continue;
      const float kept = upper ? values[i + half] : values[i];
      values[i] = kept + __shfl_xor_sync(kAllLanes, upper ? values[i] : values[i + half], half);
    }
  }
  return values[0];
}

/// What a thread reads of one row.
struct RowInputs {
  float4 streams[kStreams];
  float4 increment;
};

__device__ __forceinline__ RowInputs load_row(const BoundaryOp& op, int row, int column) {
  RowInputs inputs{};
  if (column >= op.shape.width) return inputs;
  if (op.embeddings.data != nullptr) {
    for (float4& stream : inputs.streams) stream = load<float4>(op.embeddings.row(row) + column);
    return inputs;
  }
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    inputs.streams[i] = load<float4>(op.streams.row(row) + i * op.shape.width + column);
  }
  inputs.increment = load<float4>(op.mixer_out.row(row) + column);
  if (op.feed_forward_out.data != nullptr) {
    inputs.increment = inputs.increment + load<float4>(op.feed_forward_out.row(row) + column);
  }
  return inputs;
}

__device__ __forceinline__ int own_column() {
  return static_cast<int>(blockIdx.x * kSliceColumns + 4 * threadIdx.x);
}

/// The mixes of a block's rows. Sinkhorn's rounds are slow, and their coefficients come from the boundary
/// before, which has nearly always ended. So the mixes are made before the wait, and checked after it.
template <int kRows>
class Mixes {
 public:
  /// A thread's part of the coefficients. It is apart from update(), so that other loads can overlap it.
  __device__ __forceinline__ static uint4 fetch(const BoundaryOp& op, int first_row, int count) {
    static_assert(FloatRows::stride_for(kCoefficients) == kCoefficients && kRows * kQuads <= kThreads);
    const auto thread = static_cast<int>(threadIdx.x);
    if (op.embeddings.data != nullptr || thread >= count * kQuads) return {};
    return load_fresh(op.coefficients.row(first_row) + 4 * thread);
  }

  /// The whole block calls this. Unless it is the `first_time`, it only acts on changed coefficients.
  __device__ __forceinline__ void update(const BoundaryOp& op, uint4 now, int count, bool first_time) {
    if (op.embeddings.data != nullptr) return;
    const auto thread = static_cast<int>(threadIdx.x);
    bool changed = first_time;
    if (thread < count * kQuads) {
      float* kept = &coefficients_[thread / kQuads][thread % kQuads * 4];
      const uint4 before = first_time ? now : load<uint4>(kept);
      changed |= now.x != before.x || now.y != before.y || now.z != before.z || now.w != before.w;
      if (changed) store(kept, now);
    }
    if (__syncthreads_or(changed) == 0) return;
    if (thread < count) mixes_[thread] = make_mix(coefficients_[thread], op.shape.sinkhorn_rounds);
    __syncthreads();
  }

  __device__ const Mix& operator[](int row) const { return mixes_[row]; }

 private:
  static constexpr int kQuads = kCoefficients / 4;

  alignas(16) float coefficients_[kRows][kCoefficients];
  Mix mixes_[kRows];
};

/// Each warp's part of a slice's sums.
struct WarpSums {
  float sums[kThreads / kWarp][kHyperSums];

  [[nodiscard]] __device__ float total(int k) const {
    return (sums[0][k] + sums[1][k]) + (sums[2][k] + sums[3][k]);
  }
};

/// Ends a layer, in a thread's four columns. Making one reads only weights, of which the first
/// kHeld stay in registers and the rest wait in shared memory.
template <int kHeld>
class Writer {
 public:
  __device__ __forceinline__ explicit Writer(const BoundaryOp& op) : op_(op) {
    const bool present = op.next.dynamic != nullptr && column_ < op.shape.width;
#pragma unroll
    for (int i = 0; i < kCoefficients; ++i) {
      weight(*this, i) = present ? load<float4>(op.next.dynamic + i * op.shape.width + column_) : float4{};
    }
  }

  __device__ __forceinline__ void apply(const RowInputs& inputs, const Mix& mix,
                                        float4 (&streams)[kStreams]) const {
    if (op_.embeddings.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kStreams; ++i) streams[i] = inputs.streams[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = mix.increment[i] * inputs.increment;
#pragma unroll
      for (int j = 0; j < kStreams; ++j)
        streams[i] = multiply_add(mix.streams[i][j], inputs.streams[j], streams[i]);
    }
  }

  __device__ __forceinline__ void save(int row, const float4 (&streams)[kStreams]) const {
    if (column_ >= op_.shape.width) return;
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      store(op_.streams.row(row) + i * op_.shape.width + column_, streams[i]);
  }

  __device__ __forceinline__ void sum(const float4 (&streams)[kStreams], WarpSums& out) const {
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    const float4 mean = 0.25F * ((streams[0] + streams[1]) + (streams[2] + streams[3]));
    float values[kHyperSums];
#pragma unroll
    for (int i = 0; i < kCoefficients; ++i) values[i] = dot(weight(*this, i), mean);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) values[kCoefficients + i * (i + 1) / 2 + j] = dot(streams[i], streams[j]);
    }
    float* mine = out.sums[threadIdx.x / kWarp];
    mine[lane] = transposed_sum(values, lane);
#pragma unroll
    for (int i = kWarp; i < kHyperSums; ++i) {
      const float total = warp_sum(values[i]);
      if (lane == 0) mine[i] = total;
    }
  }

 private:
  __device__ __forceinline__ static auto& weight(auto& self, int i) {
    return i < kHeld ? self.held_[i] : dynamic_shared<float4>()[(i - kHeld) * kThreads + threadIdx.x];
  }

  const BoundaryOp& op_;
  int column_ = own_column();
  float4 held_[kHeld];
};

/// |sum_i weights[i] H_i|^2, from the streams themselves. The whole block calls this.
__device__ float direct_square(const float (&weights)[kStreams], const float* streams, int width) {
  __shared__ float warp_sums[kThreads / kWarp];
  float square = 0;
#pragma unroll 1
  for (int column = 4 * static_cast<int>(threadIdx.x); column < width; column += kSliceColumns) {
    float4 sum{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      sum = multiply_add(weights[i], load<float4>(streams + i * width + column), sum);
    square += dot(sum, sum);
  }
  square = warp_sum(square);
  __syncthreads();  // An earlier call's sums have been read.
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = square;
  __syncthreads();
  return (warp_sums[0] + warp_sums[1]) + (warp_sums[2] + warp_sums[3]);
}

/// 1 / rms of sum_i weights[i] H_i. All of a row's blocks call this, with the same arguments.
template <bool kClustered>
__device__ __forceinline__ float inverse_rms(const float (&weights)[kStreams], const float* gram,
                                             const float* streams, const ResidualShape& shape) {
  float square = 0;
  float magnitude = 0;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const float term =
          __fmul_rn((i == j ? 1.0F : 2.0F) * weights[i] * weights[j], gram[i * (i + 1) / 2 + j]);
      square += term;
      magnitude += fabsf(term);
    }
  }
  // If the weights cancel an outlier that the streams share, what is left of the terms is mostly rounding.
  if (square < magnitude / 256) {
    if constexpr (kClustered) sync_cluster();
    square = direct_square(weights, streams, shape.width);
  }
  return rsqrtf(fmaf(square, __fdividef(1.0F, static_cast<float>(shape.width)), shape.norm_eps));
}

/// Begins the next layer, in a thread's four columns. Making one reads only weights.
template <bool kClustered>
class Reader {
 public:
  __device__ __forceinline__ explicit Reader(const BoundaryOp& op)
      : op_(op),
        gain_(column_ < op.shape.width ? load<float4>(op.gain + column_) : float4{}),
        own_base_(threadIdx.x < kCoefficients ? op.next.base[threadIdx.x] : 0.0F) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) read_base_[i] = op.next.base[i];
  }

  /// The whole block calls this. `sums` is [slices, kHyperSums]; in a cluster, zeros follow up to kMaxSlices.
  __device__ __forceinline__ void read(int row, const float4 (&streams)[kStreams], const float* sums,
                                       bool rehearsal = false) const {
    __shared__ float totals[kHyperSums];
    const unsigned thread = threadIdx.x;
    if (thread < kHyperSums) {
      float total = 0;
      if (!rehearsal) {
#pragma unroll
        for (unsigned slice = 0; slice < kMaxSlices; ++slice)
          total += kClustered || slice < gridDim.x ? sums[slice * kHyperSums + thread] : 0.0F;
      }
      totals[thread] = total;
    }
    __syncthreads();

    const auto scale_of = [&](const float (&weights)[kStreams]) {
      return inverse_rms<kClustered>(weights, totals + kCoefficients, op_.streams.row(row), op_.shape);
    };
    const float mean_scale = scale_of({0.25F, 0.25F, 0.25F, 0.25F});
    if (!rehearsal && blockIdx.x == 0 && thread < kCoefficients) {
      op_.coefficients.row(row)[thread] = fmaf(totals[thread], mean_scale, own_base_);
    }
    float weights[kStreams];
    float4 input{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      weights[i] = fmaf(totals[i], mean_scale, read_base_[i]);
      input = multiply_add(weights[i], streams[i], input);
    }
    const float scale = scale_of(weights);
    if (rehearsal || column_ >= op_.shape.width) return;
    store(op_.input.row(row) + column_, input);
    store_bf16(op_.out.row<Bf16>(row) + column_, scale * input * gain_);
  }

 private:
  const BoundaryOp& op_;
  int column_ = own_column();
  float4 gain_;
  float own_base_;
  float read_base_[kStreams];
};

// Grid: slices, runs of `block_rows` rows.
__global__ void __launch_bounds__(kThreads, 3)
    write_streams_kernel(const BoundaryOp op, int rows, int block_rows, float* sums) {
  __shared__ Mixes<kMaxBlockRows> mixes;
  __shared__ WarpSums warp_sums[kMaxBlockRows];
  release_successor();
  const int first_row = blockIdx.y * block_rows;
  const int count = min(block_rows, rows - first_row);
  const bool has_next = op.next.dynamic != nullptr;
  const Writer<kCoefficients> writer(op);
  mixes.update(op, mixes.fetch(op, first_row, count), count, true);
  wait_for_predecessor();

  const uint4 coefficients = mixes.fetch(op, first_row, count);
  RowInputs inputs = load_row(op, first_row, own_column());
  mixes.update(op, coefficients, count, false);
  for (int r = 0; r < count; ++r) {
    float4 streams[kStreams];
    writer.apply(inputs, mixes[r], streams);
    writer.save(first_row + r, streams);
    if (r + 1 < count) inputs = load_row(op, first_row + r + 1, own_column());
    if (has_next) writer.sum(streams, warp_sums[r]);
  }
  if (!has_next) return;

  __syncthreads();
  for (int i = threadIdx.x; i < count * kHyperSums; i += kThreads) {
    const int k = i % kHyperSums;
    sums[((first_row + i / kHyperSums) * gridDim.x + blockIdx.x) * kHyperSums + k] =
        warp_sums[i / kHyperSums].total(k);
  }
}

// Grid: slices, rows.
__global__ void __launch_bounds__(kThreads) read_streams_kernel(const BoundaryOp op, const float* sums) {
  release_successor();
  const int row = blockIdx.y;
  const int column = own_column();
  const Reader<false> reader(op);
  wait_for_predecessor();

  float4 streams[kStreams] = {};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    if (column < op.shape.width) streams[i] = load<float4>(op.streams.row(row) + i * op.shape.width + column);
  }
  reader.read(row, streams, sums + row * gridDim.x * kHyperSums);
}

/// So that two blocks fit beside one of the matrix product without spills, and eight clusters start early.
constexpr int kHeldInCluster = 10;

// Grid: a cluster of slices, rows.
__global__ void __maxnreg__(136) cross_streams_kernel(const BoundaryOp op) {
  __shared__ Mixes<1> mixes;
  __shared__ WarpSums warp_sums;
  __shared__ float sums[kMaxSlices][kHyperSums];
  __shared__ Barrier arrived;
  release_successor();
  const int row = blockIdx.y;
  const int all_sums = gridDim.x * kHyperSums;
  if (threadIdx.x == 0) {
    arrived.init(1);
    arrived.arrive_expecting(all_sums * static_cast<int>(sizeof(float)));
  }
  for (int i = all_sums + threadIdx.x; i < kMaxSlices * kHyperSums; i += kThreads)
    sums[i / kHyperSums][i % kHyperSums] = 0;
  const Writer<kHeldInCluster> writer(op);
  const Reader<true> reader(op);
  sync_cluster();

  // A rehearsal on zeros shortens the real turn, probably because it fetches the instructions.
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    const bool rehearsal = computed_here(turn) == 0;
    if (!rehearsal) wait_for_predecessor();
    const uint4 coefficients = mixes.fetch(op, row, 1);
    const RowInputs inputs = load_row(op, row, rehearsal ? op.shape.width : own_column());
    mixes.update(op, coefficients, 1, rehearsal);
    float4 streams[kStreams];
    writer.apply(inputs, mixes[0], streams);
    writer.sum(streams, warp_sums);
    __syncthreads();
    if (!rehearsal) {
      constexpr unsigned kSenders = kThreads / kHyperSums;  // of each sum
      if (threadIdx.x < kSenders * kHyperSums) {
        const unsigned k = threadIdx.x % kHyperSums;
        const float total = warp_sums.total(k);
#pragma unroll 1
        for (unsigned block = threadIdx.x / kHyperSums; block < gridDim.x; block += kSenders)
          send_to_block(block, sums[blockIdx.x][k], total, arrived);
      }
      writer.save(row, streams);
      arrived.wait(0);
    }
    reader.read(row, streams, sums[0], rehearsal);
  }
}

}  // namespace

void write_streams(const Context& context, int rows, const BoundaryOp& op, float* sums) {
  // A block reuses its weights over as many rows as still leaves work for every multiprocessor.
  const int block_rows =
      std::clamp(rows * hyper_slices(op.shape.width) / context.device.multiprocessors, 1, kMaxBlockRows);
  launch(context, write_streams_kernel,
         {dim3(hyper_slices(op.shape.width), ceil_div(rows, block_rows)), kThreads}, op, rows, block_rows,
         sums);
}

void cross_streams(const Context& context, int rows, const BoundaryOp& op, float* sums) {
  constexpr int kMostClusteredRows = 16;
  const dim3 blocks(hyper_slices(op.shape.width), rows);
  const Grid clusters{.blocks = blocks,
                      .threads = kThreads,
                      .shared_bytes = sizeof(float4) * kThreads * (kCoefficients - kHeldInCluster),
                      .clustered = true};
  // A block that is alone in its cluster may not send.
  if (rows <= kMostClusteredRows && blocks.x > 1 && allow_clusters(context, cross_streams_kernel, clusters)) {
    return launch(context, cross_streams_kernel, clusters, op);
  }
  write_streams(context, rows, op, sums);
  launch(context, read_streams_kernel, {blocks, kThreads}, op, sums);
}

}  // namespace bellows::cuda
