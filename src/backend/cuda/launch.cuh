#pragma once

// Inside a recorded step a kernel starts before its predecessor ends (dependent launch), so that it can fetch
// what is already there while it waits. Every kernel keeps three rules:
//
//   1. At least one block calls wait_for_predecessor(), so that a wait for one kernel is also a wait for all
//      before it.
//   2. Until a block has waited, it writes only cache rows that are its own. It reads only weights, the
//      StepView's arrays and cache rows of earlier steps, or else reads again afterwards.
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
  bool clustered = false;   // each run of blocks.x blocks: see allow_clusters()
};

/// Prepares the kernel for a clustered grid. False if the device cannot run clusters of that size.
template <typename... Parameters>
bool allow_clusters(const Context& context, void (*kernel)(Parameters...), const Grid& grid) {
  if (context.device.capability != 90) return false;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "configuring a kernel");
  const cudaLaunchConfig_t config{
      .gridDim = grid.blocks, .blockDim = grid.threads, .dynamicSmemBytes = grid.shared_bytes};
  int most = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config), "asking about clusters");
  return static_cast<int>(grid.blocks.x) <= most;
}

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

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (context.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.clustered) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.blocks.x, 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = context.stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace bellows::cuda
