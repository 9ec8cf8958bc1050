#include <algorithm>

#include "backend/cuda/device_math.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/memory_ops.h"
#include "base/units.h"

namespace bellows::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void apply_edits(int32_t* page_tables, const PageTableEdit* edits, int count) {
  wait_for_predecessor();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) page_tables[edits[index].entry] = edits[index].frame;
}

/// `sink` is always null, which the compiler cannot know.
__global__ void read_all(const uint4* data, size_t count, uint32_t* sink) {
  uint32_t folded = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += size_t{gridDim.x} * kThreads) {
    const uint4 value = __ldcs(data + i);
    folded ^= value.x ^ value.y ^ value.z ^ value.w;
  }
  if (folded == 1 && sink != nullptr) *sink = folded;
}

}  // namespace

void edit_page_tables(const Context& context, int32_t* page_tables, const PageTableEdit* edits, int count) {
  launch(context, apply_edits, {dim3(ceil_div(count, kThreads)), kThreads}, page_tables, edits, count);
}

double measure_read_bandwidth(const Context& context, std::span<const std::byte> device) {
  constexpr int kTrials = 6;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Stopwatch watch;
    launch(context, read_all, {dim3(context.device.multiprocessors * 16), kThreads},
           reinterpret_cast<const uint4*>(device.data()), device.size() / sizeof(uint4), nullptr);
    check(cudaStreamSynchronize(context.stream), "measuring bandwidth");
    best = std::max(best, static_cast<double>(device.size()) / watch.seconds());
  }
  return best;
}

int compiled_capability() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, apply_edits) == cudaSuccess) return attributes.ptxVersion;
  cudaGetLastError();
  return 0;
}

}  // namespace bellows::cuda
