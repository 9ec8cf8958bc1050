#pragma once

#include <atomic>
#include <cstring>
#include <exception>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "memory/point_rows.h"

namespace bellows::disk {

/// A point's rows, lent to the threads that wait for the disk. They hold them only for as long as a copy
/// takes, so the engine's thread, which makes the loan, can have them back at any time.
class RowLoan {
 public:
  /// What a borrower gets after recall().
  struct Recalled : std::exception {};

  explicit RowLoan(PointRows rows) : rows_(std::move(rows)) {}

  // For borrowers. The bytes are whole rows.
  void read(const RowArray& array, int first_row, std::span<std::byte> out) const {
    each_piece(array, first_row, out.size(), [&](std::span<std::byte> piece, size_t offset) {
      std::memcpy(&out[offset], piece.data(), piece.size());
    });
  }
  void write(const RowArray& array, int first_row, std::span<const std::byte> bytes) const {
    each_piece(array, first_row, bytes.size(), [&](std::span<std::byte> piece, size_t offset) {
      std::memcpy(piece.data(), &bytes[offset], piece.size());
    });
  }

  // For the lender.
  [[nodiscard]] std::shared_ptr<const SavedPoint> point() const { return rows_ ? rows_->point() : nullptr; }
  void recall() {
    recalled_ = true;
    const std::scoped_lock lock(mutex_);
    rows_.reset();
  }

 private:
  template <typename Copy>
  void each_piece(const RowArray& array, int first_row, size_t bytes, const Copy& copy) const {
    const std::shared_lock lock(mutex_);
    if (recalled_) throw Recalled();
    size_t offset = 0;
    for (const auto piece :
         rows_->pieces(array, first_row, first_row + static_cast<int>(bytes / array.row_bytes))) {
      copy(piece, offset);
      offset += piece.size();
    }
  }

  mutable std::shared_mutex mutex_;
  std::atomic<bool> recalled_ = false;  // set before locking, or busy borrowers could keep the lender waiting
  std::optional<PointRows> rows_;
};

}  // namespace bellows::disk
