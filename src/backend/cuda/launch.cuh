#pragma once

// Inside a recorded step a kernel starts before its predecessor ends (dependent launch), so that it can fetch
// what is already there while it waits. Every kernel keeps three rules:
//
//   1. At least one block calls wait_for_predecessor(), so that a wait for one kernel is also a wait for all
//      before it.
//   2. Until a block has waited, it writes only cache rows that are its own. It reads only weights, the
//      StepView's arrays and cache rows of earlier steps.
//   3. It reads what its predecessors wrote through plain pointers. __restrict__ and __ldg let the compiler
//      move a load above the wait.
//
// Outside a recording, each kernel starts after its predecessor's end.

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
