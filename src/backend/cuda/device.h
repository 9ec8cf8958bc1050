#pragma once

#include "backend/cuda/context.h"

namespace bellows::cuda {

/// Throws Error, naming the remedy, unless the card is there and of a kind that Bellows runs on.
cudaDeviceProp supported_card(int index);

/// Throws Error, naming the card and the remedy, unless this build can run on it.
Device open_device(int index);

/// Makes it the calling thread's current device.
void select_device(const Device& device);

/// Copies from ordinary host memory. Complete on return; safe from any thread.
void copy_to_device(const Device& device, void* destination, std::span<const std::byte> host);

}  // namespace bellows::cuda
