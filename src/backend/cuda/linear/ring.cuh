#pragma once

// A ring of stages in shared memory, which some warps fill while others drain it.

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/device_math.cuh"

namespace bellows::cuda {

/// One thread's place in the ring. Each stage ends with its two barriers.
class Ring {
 public:
  static constexpr int kBarrierBytes = 2 * sizeof(Barrier);

  /// Every thread of the block makes one, which synchronises them.
  __device__ __forceinline__ Ring(std::byte* start, int stage_bytes, int stages, int fillers, int drainers)
      : stage_bytes_(stage_bytes),
        first_(computed_here(static_cast<int>(shared_address(start)))),
        last_(first_ + (stages - 1) * stage_bytes),
        stage_(first_ + static_cast<int>(threadIdx.x) * stage_bytes) {
    if (stage_ <= last_) {
      filled().init(fillers);
      drained().init(drainers);
    }
    stage_ = first_;
    __syncthreads();
  }

  [[nodiscard]] __device__ int stages() const { return (last_ - first_) / stage_bytes_ + 1; }
  [[nodiscard]] __device__ std::byte* data() const {
    return static_cast<std::byte*>(__cvta_shared_to_generic(stage_));
  }
  [[nodiscard]] __device__ Barrier& filled() const { return barriers()[0]; }

  __device__ void wait_until_drained() const { drained().wait(parity_ ^ 1); }

  /// The same, before a bulk copy. Loads that came before a release may still be pending, and only the fence
  /// keeps the copy from overtaking them.
  __device__ void wait_for_bulk_room() const {
    wait_until_drained();
    fence_async_proxy();
  }

  __device__ void wait_for_data() const { filled().wait(parity_); }
  [[nodiscard]] __device__ bool has_data() const { return filled().ended(parity_); }
  __device__ void release() const { drained().arrive(); }

  __device__ void advance() {
    const bool wrap = stage_ == last_;
    stage_ = wrap ? first_ : stage_ + stage_bytes_;
    parity_ ^= wrap ? 1 : 0;
  }

 private:
  [[nodiscard]] __device__ Barrier& drained() const { return barriers()[1]; }
  [[nodiscard]] __device__ Barrier* barriers() const {
    return reinterpret_cast<Barrier*>(data() + stage_bytes_ - kBarrierBytes);
  }

  int stage_bytes_;
  int first_;  // addresses in shared memory
  int last_;
  int stage_;
  int parity_ = 0;
};

/// How many arrivals stream_in makes.
#if __CUDA_ARCH__ == 900
inline constexpr int kStreamArrivals = 1;
#else
inline constexpr int kStreamArrivals = kWarp;
#endif

/// The L2 cache's policy for data that is read once.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// A whole warp calls this to copy data that is read once, in multiples of 16 bytes.
__device__ __forceinline__ void stream_in(void* shared, const std::byte* global, int bytes, Barrier& filled,
                                          int lane) {
#if __CUDA_ARCH__ == 900
  const uint64_t policy = evict_first();
  if (lane != 0) return;
  filled.arrive_expecting(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&filled)), "l"(policy)
      : "memory");
#else
  // No cache policy here: some versions of ptxas miscompile one on cp.async.
  for (int offset = lane * 16; offset < bytes; offset += kWarp * 16) {
    copy_async(static_cast<std::byte*>(shared) + offset, global + offset);
  }
  filled.arrive_after_copies();
#endif
}

/// A whole warp calls this to bring multiples of 16 bytes into the L2 cache.
__device__ __forceinline__ void stream_to_l2(const std::byte* global, int bytes, int lane) {
#if __CUDA_ARCH__ == 900
  if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#else
  for (int offset = lane * 128; offset < bytes; offset += kWarp * 128) prefetch_to_l2(global + offset);
#endif
}

/// copy_async as one predicated instruction, where the compiler would branch.
__device__ __forceinline__ void copy_async_if(bool wanted, void* shared, const void* global, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(present ? 16 : 0), "r"(static_cast<int>(wanted))
      : "memory");
}

}  // namespace bellows::cuda
