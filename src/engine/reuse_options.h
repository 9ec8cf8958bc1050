#pragma once

#include "engine/point_archive.h"

namespace bellows {

struct ReuseOptions {
  /// Without it, every prompt is read from its start.
  bool enabled = true;
  /// May be null. It must outlive the engine.
  PointArchive* archive = nullptr;
};

}  // namespace bellows
