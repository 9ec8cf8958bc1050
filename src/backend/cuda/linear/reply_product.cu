// The product for reply rows (reply_block.cuh) on mma.sync, which every card has.

#include <algorithm>

#include "backend/cuda/linear/bulk_inputs.cuh"
#include "backend/cuda/linear/placement.h"
#include "backend/cuda/linear/reply_mma.cuh"
#include "backend/cuda/linear/tile_decoder.cuh"
#include "base/error.h"

namespace bellows::cuda {
namespace {

/// sums += the warp's tiles of kSlabs slabs that share their scales. The addresses are the lane's own; the
/// input's are for each 32 columns of the first slab.
template <int kBits, int kSlabs, int kGroups, int kTiles>
__device__ __forceinline__ void multiply_slabs(const std::byte* const (&inputs)[2], const std::byte* tiles,
                                               const std::byte* scales, float (&sums)[kGroups][kTiles][4]) {
  // Over one slab, only one group of rows needs these registers at a time.
  float unscaled[kGroups][kTiles][4] = {};
  uint32_t factors[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    factors[tile] = kBits <= 4 ? tile_scales(scales, 0, tile) : bf16_pair(1);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    TileFragments weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      decode_shared_tile<kBits>(tiles + (2 * slab + tile) * tile_bytes(kBits), weights[tile]);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t x[4];
        load_matrices(x, inputs[half] + input_slab_bytes(slab * kGroups + group));
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int step = i / kTiles;
          mma_bf16(unscaled[group][i % kTiles], weights[i % kTiles][2 * half + step], x[2 * step],
                   x[2 * step + 1]);
        }
      }
      if (slab + 1 < kSlabs) continue;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        float& sum = sums[group][i / 4][i % 4];
        sum = fmaf(unscaled[group][i / 4][i % 4],
                   i % 4 < 2 ? low_bf16(factors[i / 4]) : high_bf16(factors[i / 4]), sum);
      }
    }
  }
}

template <int kGroups, template <int> typename Inputs = CopiedInputs>
struct Build : Inputs<kGroups> {
  static constexpr bool kWithBlocks = false;
  /// A warp takes both tiles of a strip, unless their sums would not fit its registers.
  static constexpr int kTiles = kGroups <= 8 ? 2 : 1;
  /// With few rows, a multiprocessor keeps room for the small kernels between products.
  static constexpr int kRegisters = kGroups == 1 ? 80 : (kTiles == 1 ? 96 : 168);
  static constexpr int kAddedLoads = kGroups == 1 ? 8 : 8 * kTiles;

  template <typename Format>
  __device__ __forceinline__ static void multiply_piece(Ring& ring, const Piece& piece, int strip, int tile,
                                                        int lane, float (&sums)[kGroups][kTiles][4]) {
    constexpr int kBits = Format::kBits;
    constexpr int kSlabs = Format::kGroup / kSlabColumns;
    constexpr int kRecord = record_offset<Build>(kBits);
    const Panel& panel = piece.panel;
    const int tiles =
        computed_here(kRecord + panel.tile_offset(strip, 0, tile) + shared_tile_offset(kBits, lane));
    const int first_scales = kRecord + panel.scale_offset(strip, 0) + 2 * pair_row(lane, tile, 0);
    const int scales[2] = {computed_here(first_scales),
                           computed_here(first_scales + panel.scale_offset(0, 1))};
    const int inputs[2] = {computed_here(input_offset(lane % 8, lane / 8)),
                           computed_here(input_offset(lane % 8, 4 + lane / 8))};
    bool arrived = false;
#pragma unroll 1
    for (int left = piece.records; left > 0; --left) {
      if (!arrived) ring.wait_for_data();
      const Ring stage = ring;
      ring.advance();
      arrived = ring.has_data();  // asked now, so that the answer comes while this stage is multiplied
#pragma unroll(kGroups <= 2 ? 2 : 1)
      for (int slab = 0; slab < record_slabs(kBits); slab += kSlabs) {
        const std::byte* input = stage.data() + slab * input_slab_bytes(kGroups);
        multiply_slabs<kBits, kSlabs>({input + inputs[0], input + inputs[1]},
                                      stage.data() + tiles + slab * 2 * tile_bytes(kBits),
                                      stage.data() + (slab == 0 ? scales[0] : scales[1]), sums);
      }
      stage.release();
    }
  }
};

/// For 9 to 16 rows on capability 9.0, where narrow codes have no instructions to spare for copying inputs.
using BulkBuild = Build<2, BulkInputs>;
static_assert(!BulkBuild::kWithBlocks && BulkBuild::kAddedLoads > 0);  // or nvcc calls them unused elsewhere

__global__ void __maxnreg__(BulkBuild::kRegisters)
    bulk_product_kernel(const __grid_constant__ CUtensorMap input,
                        const __grid_constant__ ReplyArguments args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  release_successor();
  ReplyBlock<BulkBuild> block(args);
  if (block.multiplies()) {
    block.multiply();
  } else {
    block.fetch(input);
  }
#else
  __trap();
#endif
}

void launch_bulk_reply(const Context& context, int blocks, ReplyArguments args) {
  args.ring_bytes = ring_bytes(context.device, BulkBuild::kGroups, args.start);
  launch(context, bulk_product_kernel,
         {dim3(blocks), kMmaThreads<BulkBuild>, static_cast<size_t>(args.ring_bytes)},
         map_inputs(args.input, args.to.rows, BulkBuild::kGroups * kGroupRows), args);
}

void launch_reply(const Context& context, const DeviceLinear& linear, const ReplyArguments& args) {
  if (linear.with_blocks) return launch_reply_with_blocks(context, linear, args);
  const int groups = reply_groups(args.to.rows);
  if (groups == 1) return launch_mma_reply<Build<1>>(context, linear.blocks, args);
  if (has_wgmma(context.device.capability))
    return (groups == 2 ? launch_bulk_reply : launch_wgmma_reply)(context, linear.blocks, args);
  if (groups == 2) return launch_mma_reply<Build<2>>(context, linear.blocks, args);
  if (groups == 4) return launch_mma_reply<Build<4>>(context, linear.blocks, args);
  if (groups == 6) return launch_mma_reply<Build<6>>(context, linear.blocks, args);
  if (groups == 8) return launch_mma_reply<Build<8>>(context, linear.blocks, args);
  if (groups == 12) return launch_mma_reply<Build<12>>(context, linear.blocks, args);
  launch_mma_reply<Build<16>>(context, linear.blocks, args);
}

}  // namespace

void multiply_reply(const Context& context, const DeviceLinear& linear, ProductChain* chain, int rows,
                    Operand input, ProductOut out, const SplitNorm& norm) {
  require(rows <= std::min(context.limits.reply_rows, kMaxReplyRows),
          "a step has {} reply rows, more than planned", rows);
  const auto hints =
      chain != nullptr ? chain->enter(context, linear, reply_groups(rows)) : ProductChain::Hints{};
  launch_reply(context, linear,
               {.pieces = linear.pieces,
                .block_pieces = linear.block_pieces,
                .input = input,
                .to = {out, reinterpret_cast<float*>(context.exchange.data()), rows, norm},
                .start = hints.start,
                .ahead = hints.ahead});
  if (chain != nullptr) chain->leave(context);
}

}  // namespace bellows::cuda
