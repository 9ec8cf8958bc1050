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

void* ScratchLayout::take_bytes(size_t bytes) {
  const size_t start = used_;
  used_ += round_up(bytes, kBufferAlignment);
  if (memory_.empty()) return nullptr;
  require(used_ <= memory_.size(), "an op needs {} bytes of scratch memory but has {}", used_,
          memory_.size());
  return memory_.data() + start;
}

}  // namespace bellows::cuda
