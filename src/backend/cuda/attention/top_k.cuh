#pragma once

// An exact top-k by radix selection, among values in shared memory.

#include "backend/cuda/device_math.cuh"

namespace bellows::cuda {

/// Maps floats to unsigned integers of the same order.
__device__ __forceinline__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

/// Lives in the shared memory of a block of kThreads threads, all of which call select().
class TopK {
 public:
  static constexpr int kThreads = 512;
  static constexpr int kMaxCount = 0xffff;

  /// Calls emit(rank, index) for the k largest of `count` >= k values, ranked by rising index. A tie goes to
  /// the lower index. It starts with a barrier, and needs another before it is called again.
  template <typename Emit>
  __device__ __forceinline__ void select(const uint32_t* values, int count, int k, const Emit& emit) {
    const Cut cut = find_cut(values, count, k);
    // An odd run keeps neighbouring threads in different banks.
    const int run = ceil_div(count, kThreads) | 1;
    const int begin = thread() * run;
    const int end = min(begin + run, count);
    uint32_t counts = 0;  // above the cut in the low half, on it in the high half
#pragma unroll 4
    for (int i = begin; i < end; ++i) {
      const uint32_t prefix = values[i] & cut.mask;
      counts += prefix > cut.prefix ? 1 : prefix == cut.prefix ? 1 << 16 : 0;
    }
    const uint32_t before = sum_of_earlier_threads(counts);
    int ties = static_cast<int>(before >> 16);
    int rank = static_cast<int>(before & 0xffff) + min(ties, cut.ties);
    if (counts == 0) return;
#pragma unroll 4
    for (int i = begin; i < end; ++i) {
      const uint32_t prefix = values[i] & cut.mask;
      if (prefix > cut.prefix || (prefix == cut.prefix && ties++ < cut.ties)) emit(rank++, i);
    }
  }

 private:
  static constexpr int kDigits = 4;
  static constexpr int kBins = 256;
  static constexpr int kBinsPerLane = kBins / kWarp;

  /// Take the values whose masked bits exceed `prefix`, and the first `ties` of those that equal it.
  struct Cut {
    uint32_t prefix = 0;
    uint32_t mask = 0;
    int ties = 0;
  };

  struct Bin {
    int index = 0;
    int size = 0;
    int above = 0;  // values in higher bins
  };

  static __device__ int thread() { return static_cast<int>(threadIdx.x); }

  static __device__ __forceinline__ uint32_t sum_up_to_lane(uint32_t value) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (thread() % kWarp >= distance) value += earlier;
    }
    return value;
  }

  __device__ __forceinline__ uint32_t sum_of_earlier_threads(uint32_t value) {
    uint32_t sum = sum_up_to_lane(value);
    if (thread() % kWarp == kWarp - 1) warp_sums_[thread() / kWarp] = sum;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += warp < thread() / kWarp ? warp_sums_[warp] : 0;
    return sum - value;
  }

  /// The bin of the rank-th largest value. Every warp finds it for itself, which saves a barrier.
  static __device__ __forceinline__ Bin find_bin(const int* histogram, int rank) {
    const int lowest = kBins - kBinsPerLane * (thread() % kWarp + 1);
    const auto low = load<int4>(histogram + lowest);
    const auto high = load<int4>(histogram + lowest + 4);
    const int sizes[kBinsPerLane] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    int total = 0;
#pragma unroll
    for (const int size : sizes) total += size;
    const int through = static_cast<int>(sum_up_to_lane(total));
    const int owner = __ffs(static_cast<int>(__ballot_sync(kAllLanes, through >= rank))) - 1;
    Bin bin;
    int above = through - total;
#pragma unroll
    for (int i = kBinsPerLane - 1; i >= 0; --i) {
      if (above < rank) bin = {lowest + i, sizes[i], above};
      above += sizes[i];
    }
    return {__shfl_sync(kAllLanes, bin.index, owner), __shfl_sync(kAllLanes, bin.size, owner),
            __shfl_sync(kAllLanes, bin.above, owner)};
  }

  __device__ __forceinline__ Cut find_cut(const uint32_t* values, int count, int k) {
    for (int i = thread(); i < kDigits * kBins; i += kThreads) histograms_[i / kBins][i % kBins] = 0;
    __syncthreads();
    Cut cut{.ties = k};
    int tied = count;
    for (int digit = 0; digit < kDigits && tied > cut.ties; ++digit) {
      const int shift = 8 * (kDigits - 1 - digit);
#pragma unroll 4
      for (int i = thread(); i < count; i += kThreads) {
        const uint32_t value = values[i];
        if ((value & cut.mask) == cut.prefix) atomicAdd(&histograms_[digit][(value >> shift) % kBins], 1);
      }
      __syncthreads();
      const Bin bin = find_bin(histograms_[digit], cut.ties);
      cut.prefix |= static_cast<uint32_t>(bin.index) << shift;
      cut.mask |= uint32_t{kBins - 1} << shift;
      cut.ties -= bin.above;
      tied = bin.size;
    }
    return cut;
  }

  alignas(16) int histograms_[kDigits][kBins];
  uint32_t warp_sums_[kThreads / kWarp];
};

}  // namespace bellows::cuda
