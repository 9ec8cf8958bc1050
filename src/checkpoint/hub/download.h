#pragma once

#include <string>
#include <vector>

#include "base/progress.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/remote.h"

namespace bellows::hub {

/// Adds to the remote commit's snapshot those of `names` that it lacks, a few at a time. Checks the free
/// space first, resumes what was interrupted, and keeps no file whose checksum is wrong.
void download_files(const Remote& remote, const Cache& cache, const std::vector<std::string>& names,
                    const Progress& progress);

}  // namespace bellows::hub
