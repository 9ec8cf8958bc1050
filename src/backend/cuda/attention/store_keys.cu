// A warp norms and rotates one head of one row. A mean is formed by one block, whose warps each bring a term.

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/parts.h"
#include "backend/cuda/float4.cuh"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxWidth = 256;
constexpr int kParts = kMaxWidth / (4 * kWarp);
static_assert(kMaxIndexDim <= kMaxWidth);

/// A lane's part of a head: four neighbours of every 128 elements.
struct LaneValues {
  float4 at[kParts] = {};
};

/// Where a head lies in a projected row, and what is done to it.
struct Head {
  int column = 0;
  int width = 0;
  const float* norm = nullptr;
  int rotary_dim = 0;
};

/// Where the head is cached, by position and by block.
struct Destination {
  Stream tokens;
  Stream blocks;
  int column = 0;
};

__device__ int lane_index() { return static_cast<int>(threadIdx.x) % kWarp; }
__device__ int warp_index() { return static_cast<int>(threadIdx.x) / kWarp; }

__device__ int first_element(int part) { return 4 * (part * kWarp + lane_index()); }

template <typename Action>
__device__ __forceinline__ void for_lane_parts(int width, const Action& action) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (first_element(part) < width) action(part, first_element(part));
  }
}

__device__ __forceinline__ float4 load_or(float otherwise, bool present, const float* array, int element) {
  return present ? load<float4>(array + element) : make_float4(otherwise, otherwise, otherwise, otherwise);
}

__device__ __forceinline__ float4 widen(uint2 pairs) {
  return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
}

/// Rotates before it divides by the root mean square, so that no load waits for the warp's sum.
__device__ __forceinline__ LaneValues prepare(const AttentionOp& op, const Head& head, int row) {
  const bool normed = head.norm != nullptr;
  if (normed) prefetch_to_l2(head.norm + lane_index() * (head.width / kWarp));
  const float* input = op.projected.row(row) + head.column;
  const float* rotation = op.rotation.row(row);
  const int half = head.rotary_dim / 2;
  wait_for_predecessor();

  LaneValues values;
  float squares = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int element = first_element(part);
    const bool present = element < head.width;
    const bool turns = element < head.rotary_dim;
    const int pair = element < half ? element : element - half;
    const int partner = element < half ? element + half : pair;
    const float4 own = load_or(0, present, input, element);
    const float4 own_weight = load_or(1, present && normed, head.norm, element);
    const float4 other = load_or(0, turns, input, partner);
    const float4 other_weight = load_or(1, turns && normed, head.norm, partner);
    const float4 cosine = load_or(1, turns, rotation, pair);
    const float4 sine = load_or(0, turns, rotation, half + pair);
    squares += dot(own, own);
    values.at[part] =
        own * own_weight * cosine + (element < half ? -1.0F : 1.0F) * other * other_weight * sine;
  }
  if (!normed) return values;
  const float scale =
      rsqrtf(__fdividef(warp_sum(squares), static_cast<float>(head.width)) + op.shape.norm_eps);
#pragma unroll
  for (float4& part : values.at) part = scale * part;
  return values;
}

/// Calls write(element, mean) with the sum of the warps' `sums`, divided by `count`.
template <typename Write>
__device__ __forceinline__ void write_mean(const LaneValues& sums, int width, int count, const Write& write) {
  auto* shared = dynamic_shared<float[kMaxWidth]>();
  for_lane_parts(width, [&](int part, int element) { store(&shared[warp_index()][element], sums.at[part]); });
  __syncthreads();
  const int element = 4 * static_cast<int>(threadIdx.x);
  if (element >= width) return;
  float4 sum = {};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum = sum + load<float4>(&shared[warp][element]);
  write(element, __fdividef(1, static_cast<float>(count)) * sum);
}

__device__ __forceinline__ void store_query(const AttentionOp& op, int row, int head) {
  const AttentionShape& shape = op.shape;
  if (head >= shape.heads) return;
  const LaneValues values = prepare(
      op, {head * shape.query_stride(), shape.head_dim, op.weights.query_norm, shape.rotary_dim}, row);
  Bf16* out = op.queries.row<Bf16>(row) + head * shape.head_dim;
  for_lane_parts(shape.head_dim, [&](int part, int element) { store_bf16(out + element, values.at[part]); });
}

__device__ __forceinline__ void store_index_query(const AttentionOp& op, int row) {
  const AttentionShape& shape = op.shape;
  LaneValues sums;
#pragma unroll 1
  for (int head = warp_index(); head < shape.index_heads; head += kWarps) {
    const int column = shape.index_query_column() + head * shape.index_dim;
    const LaneValues values = prepare(op, {column, shape.index_dim, op.weights.index_norm}, row);
    for_lane_parts(shape.index_dim, [&](int part, int) { sums.at[part] = sums.at[part] + values.at[part]; });
  }
  write_mean(sums, shape.index_dim, shape.index_heads,
             [&](int element, float4 mean) { store(op.index_queries.row(row) + element, mean); });
}

/// Caches a row's head, and its block's mean if the row is the block's last. The block's other rows in this
/// step are being cached elsewhere at this moment, so they are computed again.
__device__ __forceinline__ void store_cached(const StepView& step, const SequenceSpan& span,
                                             const AttentionOp& op, int row, const Head& head,
                                             const Destination& to) {
  const int position = span.position + row - span.first_row;
  const bool closes_block = op.shape.sparse() && (position + 1) % op.shape.block == 0;
  const int terms = closes_block ? op.shape.block : 1;
  Bf16* means =
      closes_block ? step.cache_row<Bf16>(span, to.blocks, position / op.shape.block) + to.column : nullptr;
  LaneValues sums;
#pragma unroll 1
  for (int back = warp_index(); back < terms; back += kWarps) {
    Bf16* cached = step.cache_row<Bf16>(span, to.tokens, position - back) + to.column;
    const bool committed = position - back < span.position;
    const LaneValues values = committed ? LaneValues{} : prepare(op, head, row - back);
    for_lane_parts(head.width, [&](int part, int element) {
      const float4 value = values.at[part];
      const uint2 rounded = committed ? load<uint2>(cached + element)
                                      : uint2{pack_bf16(value.x, value.y), pack_bf16(value.z, value.w)};
      if (back == 0) store(cached + element, rounded);
      sums.at[part] = sums.at[part] + widen(rounded);
    });
  }
  if (!closes_block) return;
  write_mean(sums, head.width, terms, [&](int element, float4 mean) { store_bf16(means + element, mean); });
}

/// A row's tasks, in order: each key head's key and value; if sparse, the index key and the index query; and
/// the queries, one for each warp.
constexpr int tasks_before_queries(const AttentionShape& shape) {
  return 2 * shape.kv_heads + (shape.sparse() ? 2 : 0);
}

__device__ __forceinline__ void store_task(const StepView& step, const SequenceSpan& span,
                                           const AttentionOp& op, int row, int task) {
  const AttentionShape& shape = op.shape;
  if (task >= tasks_before_queries(shape)) {
    store_query(op, row, (task - tasks_before_queries(shape)) * kWarps + warp_index());
    return;
  }
  if (task > 2 * shape.kv_heads) {
    store_index_query(op, row);
    return;
  }
  const int column = task / 2 * shape.head_dim;
  Head head{shape.key_column() + column, shape.head_dim, op.weights.key_norm, shape.rotary_dim};
  Destination to{op.cache.tokens, op.cache.blocks, task * shape.head_dim};
  if (task % 2 == 1) head = {shape.value_column() + column, shape.head_dim};
  if (task == 2 * shape.kv_heads) {
    head = {shape.index_key_column(), shape.index_dim, op.weights.index_norm};
    to = {op.cache.index_tokens, op.cache.index_blocks};
  }
  store_cached(step, span, op, row, head, to);
}

__global__ void __launch_bounds__(kWarps* kWarp) store_keys_kernel(StepView step, AttentionOp op) {
  release_successor();
  const int row = static_cast<int>(blockIdx.y);
  const int sequence = step.row_sequence[row];
  if (sequence >= 0) {
    const SequenceSpan span = step.spans[sequence];
    store_task(step, span, op, row, static_cast<int>(blockIdx.x));
  }
  wait_for_predecessor();
}

}  // namespace

void store_keys(const Context& context, const StepView& step, const AttentionOp& op) {
  const int tasks = tasks_before_queries(op.shape) + ceil_div(op.shape.heads, kWarps);
  launch(context, store_keys_kernel,
         {dim3(tasks, step.rows), dim3(kWarps * kWarp), sizeof(float) * kWarps * kMaxWidth}, step, op);
}

}  // namespace bellows::cuda
