#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace bellows {

/// Three significant digits and a binary unit: "15.5 GiB".
std::string format_bytes(size_t bytes);

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace bellows
