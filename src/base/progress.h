#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

namespace bellows {

/// Told how far a long job has come, in bytes. Calls come from any thread, one at a time. May be empty.
using Progress = std::function<void(std::string_view label, size_t done, size_t total)>;

}  // namespace bellows
