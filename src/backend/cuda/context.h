#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>
#include <string>

#include "backend/step.h"

namespace bellows::cuda {

/// Throws Error, naming `what`, unless the call succeeded; DeviceLost if the context cannot go on.
void check(cudaError_t status, const char* what);

/// The most shared memory that a block can have on every supported card.
inline constexpr int kPortableSharedBytes = 99 * 1024;

struct Device {
  int index = 0;
  std::string name;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most for one block
  int capability = 0;    // of the code that runs on it, such as 86 or 90
};

/// Where ops are queued, and what they may use.
struct Context {
  Device device;
  cudaStream_t stream = nullptr;
  std::span<std::byte> scratch;
  StepLimits limits;
  bool dependent_launch = false;  // on while a step is recorded, from capability 90
};

/// Cuts scratch memory into aligned arrays. Over no memory it only counts, so one function can both size an
/// op's scratch and lay it out.
class ScratchLayout {
 public:
  ScratchLayout() = default;
  explicit ScratchLayout(std::span<std::byte> memory) : memory_(memory) {}

  template <typename T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

  [[nodiscard]] size_t bytes() const { return used_; }

 private:
  void* take_bytes(size_t bytes);

  std::span<std::byte> memory_;
  size_t used_ = 0;
};

}  // namespace bellows::cuda
