#pragma once

#include <thread>

#include "arch/model.h"

namespace bellows {

/// Starts a thread that maps the pages of the Engram tables, if they are smaller than `spare_bytes`. Rows are
/// chosen by a hash, so otherwise each of a step's rows would fault, and perhaps wait for the disk.
[[nodiscard]] std::jthread warm_tables(const Model& model, size_t spare_bytes);

}  // namespace bellows
