// The product for reply rows (reply_block.cuh) of a Linear that holds a block format. Groups of 16 or 32
// columns are too short for wgmma's batches, so every card uses mma.sync.

#include "backend/cuda/linear/placement.h"
#include "backend/cuda/linear/reply_mma.cuh"
#include "backend/cuda/linear/strip_reader.cuh"

namespace bellows::cuda {
namespace {

template <int kGroups>
struct Build : CopiedInputs<kGroups> {
  static constexpr bool kWithBlocks = true;
  static constexpr int kTiles = 2;
  /// With few rows, a multiprocessor keeps room for the small kernels between products.
  static constexpr int kRegisters = kGroups == 1 ? 80 : 168;
  static constexpr int kAddedLoads = kGroups <= 2 ? 8 : 16;

  template <typename Format>
  __device__ __forceinline__ static void multiply_piece(Ring& ring, const Piece& piece, int strip,
                                                        int /*tile*/, int lane,
                                                        float (&sums)[kGroups][kTiles][4]) {
    const StripReader<Format> reader(piece.panel, strip, lane, record_offset<Build>(Format::kBits));
    const int offsets[2] = {computed_here(input_offset(lane % 8, lane / 8)),
                            computed_here(input_offset(lane % 8, 4 + lane / 8))};
    bool arrived = false;
#pragma unroll 1
    for (int left = piece.records; left > 0; --left) {
      if (!arrived) ring.wait_for_data();
      const Ring stage = ring;
      ring.advance();
      arrived = ring.has_data();  // asked now, so that the answer comes while this stage is multiplied

      // Two slabs with minima or short groups would spill.
#pragma unroll(kGroups == 1 && Format::kGroup > 16 && !Format::kMinima ? 2 : 1)
      for (int slab = 0; slab < StripReader<Format>::kSlabs; ++slab) {
        const ExactTile<Format> tiles[kTiles] = {reader.exact(stage.data(), slab, 0),
                                                 reader.exact(stage.data(), slab, 1)};
        const std::byte* input = stage.data() + slab * input_slab_bytes(kGroups);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          uint32_t x[4];
          uint32_t y[4];
          load_matrices(x, input + input_slab_bytes(group) + offsets[0]);
          load_matrices(y, input + input_slab_bytes(group) + offsets[1]);
          multiply_exact(tiles, {x[0], x[1], x[2], x[3], y[0], y[1], y[2], y[3]}, sums[group]);
        }
      }
      stage.release();
    }
  }
};

/// With more rows in one pass, a warp's sums, scales and offsets would not fit its registers. So many take
/// longer to multiply than the weights take to read again.
constexpr int kPassRows = 6 * kGroupRows;

void launch_pass(const Context& context, int blocks, const ReplyArguments& args) {
  const int groups = reply_groups(args.to.rows);
  if (groups == 1) return launch_mma_reply<Build<1>>(context, blocks, args);
  if (groups == 2) return launch_mma_reply<Build<2>>(context, blocks, args);
  if (groups == 4) return launch_mma_reply<Build<4>>(context, blocks, args);
  launch_mma_reply<Build<6>>(context, blocks, args);
}

}  // namespace

void launch_reply_with_blocks(const Context& context, const DeviceLinear& linear,
                              const ReplyArguments& args) {
  const size_t result_row_bytes = (linear.gated ? sizeof(Bf16) : sizeof(float)) * args.to.out.stride;
  for (int first = 0; first < args.to.rows; first += kPassRows) {
    ReplyArguments pass = args;
    pass.input.data = args.input.row<Bf16>(first);
    pass.to.out.data = static_cast<std::byte*>(args.to.out.data) + first * result_row_bytes;
    pass.to.rows = std::min(kPassRows, args.to.rows - first);
    if (first + kPassRows < args.to.rows) pass.ahead.blocks = 0;
    launch_pass(context, linear.blocks, pass);
  }
}

}  // namespace bellows::cuda
