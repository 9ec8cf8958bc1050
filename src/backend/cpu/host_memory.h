#pragma once

#include <filesystem>

#include "backend/backend.h"
#include "base/worker_pool.h"

namespace bellows::cpu {

/// The RAM that this process may use: the machine's, within the limits of its control groups. The page cache
/// counts as free. `root` holds proc/ and sys/.
DeviceMemory host_memory(const std::filesystem::path& root = "/");

/// Throws Error if the system refuses.
Buffer allocate_host(size_t bytes);

/// Bytes per second that the pool's threads read together, in the best of three passes.
double measure_read_bandwidth(WorkerPool& pool, std::span<const std::byte> memory);

}  // namespace bellows::cpu
