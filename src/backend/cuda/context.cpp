#include "backend/cuda/context.h"

#include "backend/backend.h"

namespace bellows::cuda {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  // Reading the last error clears it, unless it is one that poisons the context.
  cudaGetLastError();
  const std::string message = std::string(what) + " failed on the GPU: " + cudaGetErrorString(status);
  if (cudaPeekAtLastError() != cudaSuccess) throw DeviceLost(message);
  throw Error(message);
}

}  // namespace bellows::cuda
