#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/ranks/transport.h"

namespace bellows {

/// The GPUs that the driver reports; none in a build without CUDA.
int cuda_device_count();
inline bool cuda_device_present() { return cuda_device_count() > 0; }

/// Throws Error, naming the cause, if there is no such GPU or it is not supported. Takes no memory on it.
void require_cuda_device(int device);

/// Throws Error, naming the cause, if there is no such GPU or this build has no kernels for it.
std::unique_ptr<Backend> make_cuda_backend(int device = 0);

/// Joins backends of distinct GPUs, which must outlive it. Throws Error if NCCL is absent or cannot.
std::unique_ptr<Transport> make_nccl_transport(std::span<Backend* const> gpus);

/// What the most demanding supported card needs. Every build has it.
std::unique_ptr<Footprint> make_cuda_footprint();

}  // namespace bellows
