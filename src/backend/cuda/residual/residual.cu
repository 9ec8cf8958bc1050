#include <algorithm>

#include "backend/cuda/block_row.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/residual/hyper_connection.h"
#include "backend/cuda/residual/residual.h"
#include "backend/cuda/residual/scratch.h"
#include "base/error.h"

namespace bellows::cuda {
namespace {

constexpr int kThreads = BlockRow::kThreads;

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
  for (int pass = 0; pass < BlockRow::kPasses; ++pass) {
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
  if (op.next.dynamic != nullptr) {
    cross_streams(context, step.rows, rest, scratch.sums);
  } else {
    write_streams(context, step.rows, rest, scratch.sums);
    last.input = op.streams;  // each of its rows begins with stream 0
    launch_norm(context, step.rows, last, {}, op.input);
  }
}

}  // namespace bellows::cuda
