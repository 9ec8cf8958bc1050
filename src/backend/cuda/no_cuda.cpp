// Stands in for the CUDA backend in a build without it.

#include "backend/cuda/cuda_backend.h"

namespace bellows {

constexpr std::string_view kNoBackend =
    "this build has no CUDA backend: build one with ./run --cuda, or pass --device cpu";

int cuda_device_count() { return 0; }

void require_cuda_device(int /*device*/) { fail("{}", kNoBackend); }

std::unique_ptr<Backend> make_cuda_backend(int /*device*/) { fail("{}", kNoBackend); }

std::unique_ptr<Transport> make_nccl_transport(std::span<Backend* const> /*gpus*/) {
  fail("this build has no CUDA backend: build one with ./run --cuda");
}

}  // namespace bellows
