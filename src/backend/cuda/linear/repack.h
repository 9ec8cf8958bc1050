#pragma once

#include <span>
#include <vector>

#include "backend/cuda/linear/layout.h"
#include "checkpoint/stored_matrix.h"

namespace bellows::cuda {

/// Turns a checkpoint's rows into panels, on the host. It keeps its buffers from one panel to the next.
class Repacker {
 public:
  /// The panel's records and then, for 8 bits, its row scales. Valid until the next call.
  std::span<const std::byte> repack(const StoredMatrix& matrix, int first_row, const Panel& panel);

 private:
  template <int kBits>
  void repack_strip(const StoredMatrix& matrix, int first_row, const Panel& panel, int strip);

  std::vector<uint8_t> codes_;  // one strip, as the checkpoint's reader gives it
  std::vector<Bf16> scales_;
  std::vector<uint32_t> panel_;
};

/// The size of what Repacker::repack returns.
size_t panel_bytes(const Panel& panel, int input_width);

}  // namespace bellows::cuda
