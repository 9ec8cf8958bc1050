#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/error.h"

namespace bellows {

/// The numbers 0 to size - 1, lent out lowest first. So memory that was never needed is never touched, and
/// numbers that are taken together tend to be adjacent.
class FreeList {
 public:
  explicit FreeList(int size) : size_(size) {}

  /// Throws Error if none is available.
  int32_t take() {
    require(available() > 0, "internal error: all {} places of a pool are taken", size_);
    if (returned_.empty()) return never_taken_++;
    std::ranges::pop_heap(returned_, std::greater{});
    const int32_t number = returned_.back();
    returned_.pop_back();
    return number;
  }

  void give_back(int32_t number) {
    returned_.push_back(number);
    std::ranges::push_heap(returned_, std::greater{});
  }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int in_use() const { return never_taken_ - static_cast<int>(returned_.size()); }
  [[nodiscard]] int available() const { return size_ - in_use(); }

 private:
  int size_;
  int32_t never_taken_ = 0;
  std::vector<int32_t> returned_;  // a heap
};

}  // namespace bellows
