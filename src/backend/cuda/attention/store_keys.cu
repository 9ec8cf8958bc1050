// A warp norms and rotates one head of one row. A mean is formed by one block, whose warps each bring a term.

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/cached_vectors.cuh"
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
  int vector = 0;
  int vectors = 0;  // keys and values in a row; 0 for index keys, which are bf16 in every format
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

/// The sum of all warps' `sums`, divided by `count`.
__device__ __forceinline__ LaneValues block_mean(const LaneValues& sums, int count) {
  auto* shared = dynamic_shared<float[kMaxWidth]>();
  for_lane_parts(kMaxWidth,
                 [&](int part, int element) { store(&shared[warp_index()][element], sums.at[part]); });
  __syncthreads();
  LaneValues mean;
  for_lane_parts(kMaxWidth, [&](int part, int element) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      mean.at[part] = mean.at[part] + load<float4>(&shared[warp][element]);
    mean.at[part] = __fdividef(1, static_cast<float>(count)) * mean.at[part];
  });
  return mean;
}

/// A head as a cache holds it.
template <CacheFormat kFormat>
class Encoded {
 public:
  __device__ Encoded(const Destination& to, int width) : to_(to), width_(width) {}

  __device__ __forceinline__ void encode(const LaneValues& values) {
    if (int8()) {
      float largest = 0;
      for (const float4& part : values.at) {
        largest =
            fmaxf(largest, fmaxf(fmaxf(fabsf(part.x), fabsf(part.y)), fmaxf(fabsf(part.z), fabsf(part.w))));
      }
      scale_ = warp_max(largest) / kLargestCode;
    }
    for_lane_parts(width_, [&](int part, int) {
      const float4 value = values.at[part];
      bits_[part] =
          int8() ? uint2{code(value.x) | code(value.y) << 8 | code(value.z) << 16 | code(value.w) << 24, 0}
                 : uint2{pack_bf16(value.x, value.y), pack_bf16(value.z, value.w)};
    });
  }

  __device__ __forceinline__ void add_to(LaneValues& sums) const {
    for_lane_parts(width_, [&](int part, int) {
      const auto decoded = [&](int i) {
        return static_cast<float>(static_cast<int8_t>(bits_[part].x >> (8 * i))) * scale_;
      };
      sums.at[part] = sums.at[part] + (int8() ? make_float4(decoded(0), decoded(1), decoded(2), decoded(3))
                                              : widen(bits_[part]));
    });
  }

  __device__ __forceinline__ void read(const std::byte* row) {
    if (int8()) scale_ = load<float>(row + scale_offset(to_.vectors, width_, to_.vector));
    for_lane_parts(width_, [&](int part, int element) {
      bits_[part] =
          int8() ? uint2{load<uint32_t>(row + offset(element)), 0} : load<uint2>(row + offset(element));
    });
  }

  __device__ __forceinline__ void write(std::byte* row) const {
    if (int8() && lane_index() == 0) store(row + scale_offset(to_.vectors, width_, to_.vector), scale_);
    for_lane_parts(width_, [&](int part, int element) {
      if (int8()) {
        store(row + offset(element), bits_[part].x);
      } else {
        store(row + offset(element), bits_[part]);
      }
    });
  }

 private:
  static constexpr float kLargestCode = 127;

  [[nodiscard]] __device__ bool int8() const { return kFormat == CacheFormat::Int8 && to_.vectors > 0; }
  [[nodiscard]] __device__ int offset(int element) const {
    return (to_.vector * width_ + element) * (int8() ? 1 : 2);
  }

  [[nodiscard]] __device__ uint32_t code(float value) const {
    const float steps = scale_ > 0 ? fminf(fmaxf(value / scale_, -kLargestCode), kLargestCode) : 0;
    return static_cast<uint8_t>(static_cast<int>(rintf(steps)));
  }

  const Destination& to_;
  int width_;
  uint2 bits_[kParts] = {};
  float scale_ = 0;
};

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
  const LaneValues mean = block_mean(sums, shape.index_heads);
  if (warp_index() != 0) return;
  for_lane_parts(shape.index_dim,
                 [&](int part, int element) { store(op.index_queries.row(row) + element, mean.at[part]); });
}

/// Caches a row's head, and its block's mean if the row is the block's last. The block's other rows in this
/// step are being cached elsewhere at this moment, so they are computed again.
template <CacheFormat kFormat>
__device__ __forceinline__ void store_cached(const StepView& step, const SequenceSpan& span,
                                             const AttentionOp& op, int row, const Head& head,
                                             const Destination& to) {
  const int position = span.position + row - span.first_row;
  const bool closes_block = op.shape.sparse() && (position + 1) % op.shape.block == 0;
  const int terms = closes_block ? op.shape.block : 1;
  std::byte* means =
      closes_block ? step.cache_row<std::byte>(span, to.blocks, position / op.shape.block) : nullptr;
  Encoded<kFormat> encoded(to, head.width);
  LaneValues sums;
#pragma unroll 1
  for (int back = warp_index(); back < terms; back += kWarps) {
    auto* cached = step.cache_row<std::byte>(span, to.tokens, position - back);
    if (position - back < span.position) {
      encoded.read(cached);
    } else {
      encoded.encode(prepare(op, head, row - back));
    }
    if (back == 0) encoded.write(cached);
    encoded.add_to(sums);
  }
  if (!closes_block) return;
  const LaneValues mean = block_mean(sums, terms);
  if (warp_index() != 0) return;
  encoded.encode(mean);
  encoded.write(means);
}

/// A row's tasks, in order: each key head's key and value; if sparse, the index key and the index query; and
/// the queries, one for each warp.
constexpr int tasks_before_queries(const AttentionShape& shape) {
  return 2 * shape.kv_heads + (shape.sparse() ? 2 : 0);
}

template <CacheFormat kFormat>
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
  Destination to{op.cache.tokens, op.cache.blocks, task, 2 * shape.kv_heads};
  if (task % 2 == 1) head = {shape.value_column() + column, shape.head_dim};
  if (task == 2 * shape.kv_heads) {
    head = {shape.index_key_column(), shape.index_dim, op.weights.index_norm};
    to = {op.cache.index_tokens, op.cache.index_blocks};
  }
  store_cached<kFormat>(step, span, op, row, head, to);
}

template <CacheFormat kFormat>
__global__ void __launch_bounds__(kWarps* kWarp) store_keys_kernel(StepView step, AttentionOp op) {
  release_successor();
  const int row = static_cast<int>(blockIdx.y);
  const int sequence = step.row_sequence[row];
  if (sequence >= 0) {
    const SequenceSpan span = step.spans[sequence];
    store_task<kFormat>(step, span, op, row, static_cast<int>(blockIdx.x));
  }
  wait_for_predecessor();
}

}  // namespace

void store_keys(const Context& context, const StepView& step, const AttentionOp& op) {
  const int tasks = tasks_before_queries(op.shape) + ceil_div(op.shape.heads, kWarps);
  const auto kernel = op.cache.format == CacheFormat::Int8 ? store_keys_kernel<CacheFormat::Int8>
                                                           : store_keys_kernel<CacheFormat::Native>;
  launch(context, kernel, {dim3(tasks, step.rows), dim3(kWarps * kWarp), sizeof(float) * kWarps * kMaxWidth},
         step, op);
}

}  // namespace bellows::cuda
