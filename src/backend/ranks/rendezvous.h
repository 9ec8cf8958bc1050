#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <utility>

#include "base/numeric.h"

namespace bellows {

/// A barrier for the ranks' threads that, unlike std::barrier, another thread can call off.
class Rendezvous {
 public:
  explicit Rendezvous(size_t ranks) : ranks_(ranks) {}

  /// Waits for every rank. False once it is called off.
  [[nodiscard]] bool meet() {
    std::unique_lock lock(mutex_);
    const size_t everyone = round_up(++arrivals_, ranks_);
    if (arrivals_ == everyone) changed_.notify_all();
    changed_.wait(lock, [&] { return called_off_ || arrivals_ >= everyone; });
    return !called_off_;
  }

  /// Ends every wait, now and later. True for the first caller alone.
  bool call_off() {
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
    return !std::exchange(called_off_, true);
  }

  [[nodiscard]] bool called_off() const {
    const std::scoped_lock lock(mutex_);
    return called_off_;
  }

 private:
  size_t ranks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  size_t arrivals_ = 0;
  bool called_off_ = false;
};

}  // namespace bellows
