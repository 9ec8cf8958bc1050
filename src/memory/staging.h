#pragma once

#include <span>
#include <vector>

#include "memory/cache_pool.h"

namespace bellows {

/// Device frames that a prompt step borrows, to read spilled pages at the device's speed. Its rows choose
/// nearly every block between them, so each layer in turn gets all its pages, in the same frames. It must
/// last until the step is queued.
class Staging {
 public:
  explicit Staging(CachePool& pool);
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Takes frames for the spilled pages of the step's tables: none if there are none, and fewer if the pool
  /// is short.
  void borrow(std::span<PageTable* const> tables);
  /// The page-table entry for a layer's next spilled page: a borrowed frame while they last, and then the
  /// host's.
  int32_t entry_for(int layer, int32_t host);

  /// By layer: what must be copied before it attends.
  [[nodiscard]] std::span<const FrameCopies> copies() const { return copies_; }

 private:
  CachePool& pool_;
  std::vector<int32_t> frames_;
  std::vector<size_t> used_;  // by layer
  std::vector<FrameCopies> copies_;
};

}  // namespace bellows
