#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "base/numeric.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"

namespace bellows {

inline constexpr size_t kDefaultShardBytes = 4 * kGiB;

/// Writes shards, their index and the documents into a folder that is new or empty, on all cores. Checks the
/// free space first, and takes its files back if it fails. A tensor larger than `shard_bytes` gets a shard of
/// its own.
void write_safetensors_folder(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                              const Progress& progress, size_t shard_bytes = kDefaultShardBytes);

/// The same checkpoint, with the chosen tensors copied to mapped files in `folder`. The files have no names,
/// so they go with the last use of their tensors, or with the process however it ends.
Checkpoint spill_tensors(const Checkpoint& checkpoint, const std::function<bool(std::string_view)>& chosen,
                         const std::filesystem::path& folder, const Progress& progress);

}  // namespace bellows
