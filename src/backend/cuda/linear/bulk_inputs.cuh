#pragma once

#include "backend/cuda/linear/reply_block.cuh"
#include "backend/cuda/linear/wgmma.cuh"

namespace bellows::cuda {

/// The part of a Build (reply_block.cuh) that brings its inputs by the tensor copies of capability 9.0. They
/// land as CopiedInputs would put them, and leave the multiprocessor's instructions to the multiplying warps.
template <int kRowGroups>
struct BulkInputs {
  static constexpr int kGroups = kRowGroups;
  static constexpr int kStageAlignment = kSwizzleBytes;
  static constexpr int kInputArrivals = 1;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ static void fetch_inputs(Ring ring, const Piece* first, const Piece* end,
                                      const CUtensorMap& input, int /*rows*/, int lane) {
    if (lane != 0) return;
    cute::prefetch_tma_descriptor(&input);
#pragma unroll 1
    for (const Piece* piece = first; piece != end; ++piece) {
      const int slabs = record_slabs(piece->panel.bits);
      int column = piece->first_record * slabs * kSlabColumns;
      const int records = piece->records;
      if (piece == first) wait_for_predecessor();  // as late as can be
#pragma unroll 1
      for (int left = records; left > 0; --left) {
        ring.wait_for_bulk_room();
        ring.filled().arrive_expecting(slabs * input_slab_bytes(kGroups));
        for (int slab = 0; slab < slabs; ++slab, column += kSlabColumns) {
          copy_slab(input, column, 0, ring.data() + slab * input_slab_bytes(kGroups), ring.filled());
        }
        ring.advance();
      }
    }
  }
#endif
};

}  // namespace bellows::cuda
