#include "backend/cuda/device.h"

#include <algorithm>

#include "backend/cuda/memory_ops.h"
#include "base/error.h"

namespace bellows::cuda {

cudaDeviceProp supported_card(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver,
          "no NVIDIA driver for CUDA 13 was found: install driver 580 or newer, or pass --device cpu");
  require(status == cudaSuccess, "no GPU can be used ({}): pass --device cpu", cudaGetErrorString(status));
  require(index >= 0 && index < count, "there is no GPU {}: pass --gpu with a number below {}", index, count);

  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking about the GPU");
  const int card = properties.major * 10 + properties.minor;
  require(card == 86 || card == 89 || card == 90 || card == 120,
          "{} has compute capability {}.{}, and Bellows runs on 8.6, 8.9, 9.0 and 12.0: pass --device cpu",
          properties.name, properties.major, properties.minor);
  return properties;
}

Device open_device(int index) {
  const cudaDeviceProp properties = supported_card(index);
  Device device{.index = index,
                .name = properties.name,
                .multiprocessors = properties.multiProcessorCount,
                .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
                .l2_bytes = properties.l2CacheSize};
  select_device(device);
  device.capability = compiled_capability();
  require(device.capability != 0,
          "this build has no kernels for {} (compute capability {}.{}): build it with ./run", device.name,
          properties.major, properties.minor);
  // Code for another card keeps to that card's limits, so that running it here tests it.
  if (device.capability != 90) device.shared_bytes = std::min(device.shared_bytes, kPortableSharedBytes);
  return device;
}

void select_device(const Device& device) { check(cudaSetDevice(device.index), "selecting the device"); }

void copy_to_device(const Device& device, void* destination, std::span<const std::byte> host) {
  select_device(device);
  check(cudaMemcpyAsync(destination, host.data(), host.size(), cudaMemcpyHostToDevice, cudaStreamPerThread),
        "loading weights");
  check(cudaStreamSynchronize(cudaStreamPerThread), "loading weights");
}

}  // namespace bellows::cuda
