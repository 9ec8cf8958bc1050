#pragma once

// Barriers in shared memory, and on capability 9.0 between the blocks of a cluster.

#include "backend/cuda/ptx.cuh"

namespace bellows::cuda {

/// A barrier whose waiters need not arrive. A phase ends with the last expected arrival.
class Barrier {
 public:
  /// A block-wide barrier must come between this and any use.
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
                 : "memory");
  }

  /// Arrives once this thread's earlier copy_async calls have finished.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// From capability 9.0: arrives, and keeps the phase open until bulk copies have brought this many bytes.
  __device__ __forceinline__ void arrive_expecting([[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
#endif
  }

  /// Whether the phase with this parity has ended. On a new barrier, parity 1 has.
  __device__ __forceinline__ bool ended(int parity) {
    uint32_t result;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(result)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return result != 0;
  }

  __device__ __forceinline__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
#else
    while (!ended(parity)) __nanosleep(20);
#endif
  }

 private:
  uint64_t state_;
};

/// Waits for every thread of the cluster, and then sees what they wrote.
__device__ __forceinline__ void sync_cluster() {
#if __CUDA_ARCH__ == 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

/// Sets `shared` in another block of the cluster, where the bytes count towards `arrived`. Unlike a store
/// and a barrier, this does not wait for the thread's earlier stores.
__device__ __forceinline__ void send_to_block([[maybe_unused]] int block, [[maybe_unused]] float& shared,
                                              [[maybe_unused]] float value,
                                              [[maybe_unused]] Barrier& arrived) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, "
      "%0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [barrier]; }" ::"r"(block),
      "r"(shared_address(&shared)), "r"(shared_address(&arrived)), "r"(__float_as_uint(value))
      : "memory");
#endif
}

}  // namespace bellows::cuda
