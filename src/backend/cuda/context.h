#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>
#include <string>

#include "backend/cuda/hardware.h"
#include "backend/step.h"

namespace bellows::cuda {

/// Throws Error, naming `what`, unless the call succeeded; DeviceLost if the context cannot go on.
void check(cudaError_t status, const char* what);

struct Device {
  int index = 0;
  std::string name;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most for one block
  int l2_bytes = 0;
  int capability = 0;  // of the code that runs on it, such as 86 or 90
};

/// Where ops are queued, and what they may use.
struct Context {
  Device device;
  cudaStream_t stream = nullptr;
  std::span<std::byte> scratch;
  std::span<std::byte> exchange;  // where the blocks of a product meet; all bits are set between products
  StepLimits limits;
  bool dependent_launch = false;  // on while a step is recorded, from capability 90
};

}  // namespace bellows::cuda
