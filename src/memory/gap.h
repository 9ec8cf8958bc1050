#pragma once

#include <cstddef>

namespace bellows {

/// An aligned part of a block of memory that is idle for a time.
struct Gap {
  size_t offset = 0;
  size_t bytes = 0;
};

}  // namespace bellows
