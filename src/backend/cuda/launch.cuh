#pragma once

// Inside a recorded step a kernel starts before its predecessor ends (dependent launch), so that it can fetch
// what is already there while it waits. Every kernel keeps three rules:
//
//   1. Every block calls wait_for_predecessor() before it ends, so that waiting for one kernel covers all
//   before.
//   2. Until then it writes only cache rows that are its own, and reads only weights, the StepView's arrays
//   and
//      cache rows of earlier steps.
//   3. It reads what its predecessors wrote through plain pointers. __restrict__ and __ldg let the compiler
//   move
//      a load above the wait.

#include <cuda_runtime.h>

#include "backend/cuda/context.h"

namespace bellows::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;  // dynamic
};

template <typename... Parameters, typename... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  // Kernels share a multiprocessor only if they agree on how it divides its memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "configuring a kernel");
  cudaFuncAttributes current{};
  check(cudaFuncGetAttributes(&current, kernel), "loading a kernel");
  if (static_cast<int>(grid.shared_bytes) > current.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
  }

  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = context.stream,
                                  .attrs = &overlap,
                                  .numAttrs = context.dependent_launch ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace bellows::cuda
