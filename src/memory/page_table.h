#pragma once

#include <cstdint>
#include <vector>

#include "memory/cache_layout.h"

namespace bellows {

/// The numbers 0 to size - 1, lent out. The last one back is the first out again, so memory that was never
/// needed is never touched.
class FreeList {
 public:
  explicit FreeList(int size);

  /// Throws Error if none is available.
  int32_t take();
  void give_back(int32_t number) { free_.push_back(number); }

  [[nodiscard]] int available() const { return static_cast<int>(free_.size()); }
  [[nodiscard]] int size() const { return size_; }

 private:
  int size_;
  std::vector<int32_t> free_;
};

/// What sequences share: the frames of every cache, and the device's page tables.
struct CachePool {
  CacheLayout layout;
  FreeList frames;
  FreeList tables;
};

/// One sequence's claim on a pool, which must outlive it. The device's copy follows by PageTableEdits.
class PageTable {
 public:
  explicit PageTable(CachePool& pool);
  ~PageTable();
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;

  /// How many frames grow() would take.
  [[nodiscard]] int frames_wanted(int position, int rows) const;
  /// Takes the pages that a step of `rows` rows from `position` lacks, and appends an edit for each. Throws
  /// Error, having taken nothing, if the pool is short.
  void grow(int position, int rows, std::vector<PageTableEdit>& edits);
  /// Frees the pages that no row from `position` on can read.
  void trim(int position);

  [[nodiscard]] int frames_held() const;
  /// Where it starts among the device's tables.
  [[nodiscard]] int32_t first_entry() const { return table_ * pool_.layout.table_entries; }

 private:
  void free_before(size_t stream, int end_page);

  CachePool& pool_;
  std::vector<int32_t> entries_;
  std::vector<PageRange> held_;  // by stream
  int32_t table_;
};

}  // namespace bellows
