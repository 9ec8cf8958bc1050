#pragma once

#include <cstddef>
#include <span>

#include "backend/backend.h"

namespace bellows {

/// Cuts a block of memory into aligned arrays, front to back. Over no memory it only counts and returns null,
/// so one function can both size a set of buffers and lay it out.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::span<std::byte> memory) : memory_(memory) {}

  template <typename T>
  T* take(size_t count) {
    return static_cast<T*>(static_cast<void*>(take_bytes(count * sizeof(T)).data()));
  }

  std::span<std::byte> take_bytes(size_t bytes) {
    const size_t offset = used_;
    used_ += padded(bytes);
    if (memory_.data() == nullptr) return {};
    require(used_ <= memory_.size(), "internal error: {} bytes were planned and {} are needed",
            memory_.size(), used_);
    return memory_.subspan(offset, bytes);
  }

  [[nodiscard]] size_t used() const { return used_; }

  /// What an array of this size takes from an arena.
  static constexpr size_t padded(size_t bytes) { return round_up(bytes, kBufferAlignment); }

 private:
  std::span<std::byte> memory_;
  size_t used_ = 0;
};

}  // namespace bellows
