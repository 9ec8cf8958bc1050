#pragma once

#include "engine/disk/catalog.h"
#include "engine/disk/point_files.h"

namespace bellows::disk {

/// Lists the points that can be used, and logs a line for each that cannot. With `sweep`, which needs the
/// folder's lock, also removes those of its own files that are damaged, unfinished or needed by no point.
Catalog scan_folder(const PointFiles& files, bool sweep);

}  // namespace bellows::disk
