#pragma once

#include <filesystem>

#include "base/progress.h"
#include "checkpoint/hub/model_id.h"
#include "checkpoint/hub/options.h"

namespace bellows::hub {

/// Brings the cached copy of a model up to date, fetching only the files that Bellows reads, and returns its
/// folder. Offline, or if the hub gives no listing, a whole cached copy will do.
std::filesystem::path pull(const ModelId& id, const Options& options, const Progress& progress);

}  // namespace bellows::hub
