#pragma once

// The kernel for reply rows (reply_block.cuh) that every card has, and its inputs' way into the ring. Its
// Builds multiply with mma.sync, and also name their kRegisters.

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/linear/reply_block.cuh"

namespace bellows::cuda {

/// Where 8 columns of one of a group's rows are. The exchange of chunks keeps ldmatrix free of bank
/// conflicts.
__device__ __forceinline__ int input_offset(int row, int chunk) {
  return row * kSlabRowBytes + (chunk ^ row) * 16;
}

/// The part of a Build that brings its inputs, 16 bytes for each lane at a time.
template <int kRowGroups>
struct CopiedInputs {
  static constexpr int kGroups = kRowGroups;
  static constexpr int kStageAlignment = 128;
  static constexpr int kInputArrivals = kWarp;

  __device__ static void fetch_inputs(Ring ring, const Piece* first, const Piece* end, Operand input,
                                      int rows, int lane) {
    // Each pass copies four rows of a slab.
    const int offsets[2] = {computed_here(input_offset(lane / 8, lane % 8)),
                            computed_here(input_offset(4 + lane / 8, lane % 8))};
    const int passes = computed_here(ceil_div(rows - lane / 8, 4));
    const Bf16* row = input.row<Bf16>(lane / 8);
#pragma unroll 1
    for (const Piece* piece = first; piece != end; ++piece) {
      const int slabs = record_slabs(piece->panel.bits);
      int column = piece->first_record * slabs * kSlabColumns + lane % 8 * 8;
      const int records = piece->records;
      if (piece == first) wait_for_predecessor();  // as late as can be
#pragma unroll 1
      for (int left = records; left > 0; --left, column += slabs * kSlabColumns) {
        ring.wait_until_drained();
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
          const int count = slab < slabs ? passes : 0;
          const bool inside = column + slab * kSlabColumns < input.width;
          std::byte* to = ring.data() + slab * input_slab_bytes(kGroups);
#pragma unroll
          for (int pass = 0; pass < 2 * kGroups; ++pass) {
            copy_async_if(pass < count, to + offsets[pass % 2] + pass / 2 * kGroupRows * kSlabRowBytes,
                          row + (column + 4 * pass * input.width) + slab * kSlabColumns, inside);
          }
        }
        ring.filled().arrive_after_copies();
        ring.advance();
      }
    }
  }
};

template <typename Build>
__global__ void __maxnreg__(Build::kRegisters)
    reply_product_kernel(const __grid_constant__ ReplyArguments args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (!Build::kWithBlocks && Build::kGroups > 1) __trap();  // other kernels serve these, so they need no code
#endif
  release_successor();
  ReplyBlock<Build> block(args);
  if (!block.multiplies()) {
    block.fetch(args.input);
    return;
  }
  block.multiply();
}

/// With few rows, a multiprocessor keeps room for other kernels. On capability 9.0 a ring takes just over
/// half of its memory, so that an early launch cannot put two blocks on one. The smaller ring is the rest.
inline int ring_bytes(const Device& device, int groups, const Start& start) {
  constexpr int kRoomBytes = 16 * 1024;
  constexpr int kDriverBytes = 1024;  // of each block
  constexpr int kGrainBytes = 128;
  if (groups > 2) return device.shared_bytes;
  if (device.capability != 90) return device.shared_bytes - (groups == 1 ? kRoomBytes : 0);
  return (device.shared_bytes - kDriverBytes) / 2 + (start.smaller_ring ? -kGrainBytes : kGrainBytes);
}

template <typename Build>
inline constexpr int kMmaThreads = (kMultiplyingWarps<Build> + kFetchingWarps) * kWarp;

template <typename Build>
void launch_mma_reply(const Context& context, int blocks, ReplyArguments args) {
  args.ring_bytes = ring_bytes(context.device, Build::kGroups, args.start);
  launch(context, reply_product_kernel<Build>,
         {dim3(blocks), kMmaThreads<Build>, static_cast<size_t>(args.ring_bytes)}, args);
}

}  // namespace bellows::cuda
