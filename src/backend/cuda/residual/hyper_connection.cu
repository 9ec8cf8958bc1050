// The mHC boundary, with each row cut into slices so that even a single row spreads over many
// multiprocessors.
//
// As written, it needs two reductions over the row, one after the other: the coefficients, and then the norm
// of the input that they select. But |sum_i c_i H_i|^2 = c^T G c for the streams' Gram matrix G, so one round
// of partial sums between the two kernels gives both.

#include <algorithm>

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

struct Mix {
  float streams[kStreams][kStreams];  // [to, from]
  float increment[kStreams];
};

__device__ void normalise(float& a, float& b, float& c, float& d) {
  const float factor = __fdividef(1.0F, fmaxf((a + b) + (c + d), 1e-9F));
  a *= factor;
  b *= factor;
  c *= factor;
  d *= factor;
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

// Grid: slices, runs of `block_rows` rows.
__global__ void __launch_bounds__(kThreads, 3)
    write_streams_kernel(const BoundaryOp op, int rows, int block_rows, float* sums) {
  __shared__ Mix mixes[kMaxBlockRows];
  __shared__ float warp_sums[kMaxBlockRows][kThreads / kWarp][kHyperSums];
  release_successor();
  const int thread = threadIdx.x;
  const int lane = thread % kWarp;
  const int column = blockIdx.x * kSliceColumns + 4 * thread;
  const int first_row = blockIdx.y * block_rows;
  const int count = min(block_rows, rows - first_row);
  const bool inside = column < op.shape.width;
  const bool first_layer = op.embeddings.data != nullptr;
  const bool has_next = op.next.dynamic != nullptr;

  float4 weights[kCoefficients];
#pragma unroll
  for (int i = 0; i < kCoefficients; ++i) {
    weights[i] = has_next && inside ? load<float4>(op.next.dynamic + i * op.shape.width + column) : float4{};
  }
  wait_for_predecessor();

  RowInputs inputs = load_row(op, first_row, column);
  if (!first_layer && thread < count) {
    mixes[thread] = make_mix(op.coefficients.row(first_row + thread), op.shape.sinkhorn_rounds);
  }
  __syncthreads();

  for (int r = 0; r < count; ++r) {
    float4 streams[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = inputs.streams[i];
      if (!first_layer) {
        streams[i] = mixes[r].increment[i] * inputs.increment;
#pragma unroll
        for (int j = 0; j < kStreams; ++j)
          streams[i] = streams[i] + mixes[r].streams[i][j] * inputs.streams[j];
      }
      if (inside) store(op.streams.row(first_row + r) + i * op.shape.width + column, streams[i]);
    }
    if (r + 1 < count) inputs = load_row(op, first_row + r + 1, column);
    if (!has_next) continue;

    const float4 mean = 0.25F * ((streams[0] + streams[1]) + (streams[2] + streams[3]));
    float values[kHyperSums];
#pragma unroll
    for (int i = 0; i < kCoefficients; ++i) values[i] = dot(weights[i], mean);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) values[kCoefficients + i * (i + 1) / 2 + j] = dot(streams[i], streams[j]);
    }
    float* mine = warp_sums[r][thread / kWarp];
    mine[lane] = transposed_sum(values, lane);
#pragma unroll
    for (int i = kWarp; i < kHyperSums; ++i) {
      const float sum = warp_sum(values[i]);
      if (lane == 0) mine[i] = sum;
    }
  }
  if (!has_next) return;

  __syncthreads();
  for (int i = thread; i < count * kHyperSums; i += kThreads) {
    const auto& parts = warp_sums[i / kHyperSums];
    const int k = i % kHyperSums;
    sums[((first_row + i / kHyperSums) * gridDim.x + blockIdx.x) * kHyperSums + k] =
        (parts[0][k] + parts[1][k]) + (parts[2][k] + parts[3][k]);
  }
}

/// |sum_i weights[i] H_i|^2, from the streams themselves. The whole block calls this.
__device__ float direct_square(const float (&weights)[kStreams], const float* streams, int width) {
  __shared__ float warp_sums[kThreads / kWarp];
  float square = 0;
#pragma unroll 1
  for (int column = 4 * static_cast<int>(threadIdx.x); column < width; column += kSliceColumns) {
    float4 sum{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) sum = sum + weights[i] * load<float4>(streams + i * width + column);
    square += dot(sum, sum);
  }
  square = warp_sum(square);
  __syncthreads();  // An earlier call's sums have been read.
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = square;
  __syncthreads();
  return (warp_sums[0] + warp_sums[1]) + (warp_sums[2] + warp_sums[3]);
}

/// 1 / rms of sum_i weights[i] H_i. The whole block calls this, with the same arguments.
__device__ __forceinline__ float inverse_rms(const float (&weights)[kStreams], const float* gram,
                                             const float* streams, const ResidualShape& shape) {
  float square = 0;
  float magnitude = 0;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const float term = (i == j ? 1.0F : 2.0F) * weights[i] * weights[j] * gram[i * (i + 1) / 2 + j];
      square += term;
      magnitude += fabsf(term);
    }
  }
  // If the weights cancel an outlier that the streams share, what is left of the terms is mostly rounding.
  if (square < magnitude / 256) square = direct_square(weights, streams, shape.width);
  return rsqrtf(__fdividef(square, static_cast<float>(shape.width)) + shape.norm_eps);
}

// Grid: slices, rows.
__global__ void __launch_bounds__(kThreads) read_streams_kernel(const BoundaryOp op, const float* sums) {
  __shared__ float totals[kHyperSums];
  release_successor();
  const int thread = threadIdx.x;
  const int row = blockIdx.y;
  const int column = blockIdx.x * kSliceColumns + 4 * thread;
  const bool inside = column < op.shape.width;
  const float4 gain = inside ? load<float4>(op.gain + column) : float4{};
  const float own_base = thread < kCoefficients ? op.next.base[thread] : 0.0F;
  float read[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) read[i] = op.next.base[i];
  wait_for_predecessor();

  float4 streams[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    streams[i] = inside ? load<float4>(op.streams.row(row) + i * op.shape.width + column) : float4{};
  }
  if (thread < kHyperSums) {
    float total = 0;
#pragma unroll
    for (unsigned slice = 0; slice < kMaxWidth / kSliceColumns; ++slice) {
      total += slice < gridDim.x ? sums[(row * gridDim.x + slice) * kHyperSums + thread] : 0.0F;
    }
    totals[thread] = total;
  }
  __syncthreads();

  const float* gram = totals + kCoefficients;
  const float mean_scale = inverse_rms({0.25F, 0.25F, 0.25F, 0.25F}, gram, op.streams.row(row), op.shape);
  if (blockIdx.x == 0 && thread < kCoefficients) {
    op.coefficients.row(row)[thread] = fmaf(totals[thread], mean_scale, own_base);
  }
  float4 input{};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    read[i] = fmaf(totals[i], mean_scale, read[i]);
    input = input + read[i] * streams[i];
  }
  const float scale = inverse_rms(read, gram, op.streams.row(row), op.shape);
  if (!inside) return;
  store(op.input.row(row) + column, input);
  store_bf16(op.out.row<Bf16>(row) + column, scale * input * gain);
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

void read_streams(const Context& context, int rows, const BoundaryOp& op, const float* sums) {
  launch(context, read_streams_kernel, {dim3(hyper_slices(op.shape.width), rows), kThreads}, op, sums);
}

}  // namespace bellows::cuda
