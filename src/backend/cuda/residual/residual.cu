#include <algorithm>

#include "backend/cuda/float4.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/residual/hyper_connection.h"
#include "backend/cuda/residual/residual.h"
#include "backend/cuda/residual/scratch.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kPasses = kMaxWidth / (4 * kThreads);

/// A block's row, in registers. Columns past the width, and all of a null row, are zero.
struct BlockRow {
  float4 parts[kPasses];

  __device__ static int column(int pass) { return 4 * (pass * kThreads + static_cast<int>(threadIdx.x)); }

  __device__ __forceinline__ BlockRow(const float* row, int width) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      parts[pass] = row != nullptr && column(pass) < width ? load<float4>(row + column(pass)) : float4{};
    }
  }

  __device__ __forceinline__ BlockRow(FloatRows rows, int width)
      : BlockRow(rows.data != nullptr ? rows.row(static_cast<int>(blockIdx.x)) : nullptr, width) {}

  __device__ __forceinline__ void add(const BlockRow& other, float factor = 1) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) parts[pass] = parts[pass] + factor * other.parts[pass];
  }

  __device__ __forceinline__ void save(FloatRows rows) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (column(pass) < rows.width)
        store(rows.row(static_cast<int>(blockIdx.x)) + column(pass), parts[pass]);
    }
  }

  /// The whole block calls this, once in a kernel.
  __device__ __forceinline__ float block_dot(const BlockRow& other) const {
    __shared__ float warp_sums[kThreads / kWarp];
    float sum = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sum += dot(parts[pass], other.parts[pass]);
    sum = warp_sum(sum);
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
    __syncthreads();
    float total = 0;
    for (const float part : warp_sums) total += part;
    return total;
  }
};

/// With kKeepSum, the row gains `second_addend` too and is kept in `sum`.
template <bool kKeepSum>
__global__ void __launch_bounds__(kThreads)
    norm_kernel(const NormOp op, FloatRows second_addend, FloatRows sum) {
  release_successor();
  const int width = op.out.width;
  const BlockRow gain(op.gain, width);
  wait_for_predecessor();

  BlockRow row(op.input, width);
  row.add(BlockRow(op.addend, width));
  if constexpr (kKeepSum) {
    row.add(BlockRow(second_addend, width));
    row.save(sum);
  }
  const float scale = rsqrtf(__fdividef(row.block_dot(row), static_cast<float>(width)) + op.eps);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = BlockRow::column(pass);
    if (column < width) {
      store_bf16(op.out.row<Bf16>(static_cast<int>(blockIdx.x)) + column,
                 scale * row.parts[pass] * gain.parts[pass]);
    }
  }
}

/// The whole increment of a layer that has Engram.
__global__ void __launch_bounds__(kThreads) engram_increment_kernel(const BoundaryOp op, FloatRows out) {
  release_successor();
  const int width = op.shape.width;
  const BlockRow gate(op.engram.weight, width);
  wait_for_predecessor();

  BlockRow increment(op.mixer_out, width);
  increment.add(BlockRow(op.feed_forward_out, width));
  BlockRow output(op.input, width);
  output.add(increment);
  increment.add(BlockRow(op.engram.value, width), sigmoid(output.block_dot(gate) + op.engram.bias));
  increment.save(out);
}

void launch_norm(const Context& context, int rows, const NormOp& op, FloatRows second_addend, FloatRows sum) {
  require(op.out.width <= kMaxWidth,
          "a norm over {} values is wider than the GPU's limit of {}: pass --device cpu", op.out.width,
          kMaxWidth);
  launch(context, sum.data != nullptr ? norm_kernel<true> : norm_kernel<false>, {dim3(rows), kThreads}, op,
         second_addend, sum);
}

}  // namespace

void norm(const Context& context, const StepView& step, const NormOp& op) {
  launch_norm(context, step.rows, op, {}, {});
}

void cross_boundary(const Context& context, const StepView& step, const BoundaryOp& op) {
  Arena arena(context.scratch);
  const ResidualScratch scratch(arena, op.shape.width, step.rows);
  BoundaryOp rest = op;
  if (op.engram.value.data != nullptr) {
    launch(context, engram_increment_kernel, {dim3(step.rows), kThreads}, op, scratch.increment);
    rest.mixer_out = scratch.increment;
    rest.feed_forward_out = {};
  }

  NormOp last{.gain = op.gain, .eps = op.shape.norm_eps, .out = op.out};
  if (op.shape.streams == 1) {
    last.input = op.embeddings.data != nullptr ? op.embeddings : op.input;
    last.addend = rest.mixer_out;
    launch_norm(context, step.rows, last, rest.feed_forward_out, op.input);
    return;
  }
  write_streams(context, step.rows, rest, scratch.sums);
  if (op.next.dynamic != nullptr) {
    read_streams(context, step.rows, op, scratch.sums);
  } else {
    last.input = op.streams;  // each of its rows begins with stream 0
    launch_norm(context, step.rows, last, {}, op.input);
  }
}

}  // namespace bellows::cuda
