// The product for reply rows (reply_block.cuh) on the wgmma of capability 9.0. The tensor cores add up
// columns in the same order as with mma.sync, so a row gets the same bits from either. An instruction takes
// as long for 8 rows as for 48, so this pays only above 16.

#include "backend/cuda/launch.cuh"
#include "backend/cuda/linear/bulk_inputs.cuh"

namespace bellows::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroup;  // two multiply, and the third lends them its registers

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int kGroups>
struct Build : BulkInputs<kGroups> {
  static constexpr bool kWithBlocks = false;
  static constexpr int kTiles = 2;
  static constexpr int kAddedLoads = 24;

  /// While the tensor cores multiply one tile, the warp decodes the next and, if it has the registers, scales
  /// the last run. A run is a tile's slabs that share their scales.
  template <typename Format>
  __device__ __forceinline__ static void multiply_piece(Ring& ring, const Piece& piece, int strip,
                                                        int /*tile*/, int lane,
                                                        float (&sums)[kGroups][2][4]) {
    constexpr int kBits = Format::kBits;
    constexpr int kRecord = record_offset<Build>(kBits);
    constexpr int kSlabs = record_slabs(kBits);
    constexpr int kTurns = 2 * kSlabs;  // [tile, slab]
    constexpr int kRun = Format::kGroup / kSlabColumns;
    constexpr int kDepth = kGroups <= 8 ? 2 : 1;  // runs whose sums have registers
    const Panel& panel = piece.panel;
    const int tiles =
        computed_here(kRecord + panel.tile_offset(strip, 0, 0) + shared_tile_offset(kBits, lane));
    const int first_scales = kRecord + panel.scale_offset(strip, 0) + 2 * pair_row(lane, 0, 0);
    const int scales[2] = {computed_here(first_scales),
                           computed_here(first_scales + panel.scale_offset(0, 1))};
#pragma unroll 1
    for (int left = piece.records; left > 0; --left) {
      ring.wait_for_data();
      const std::byte* stage = ring.data();
      const uint64_t inputs = describe_inputs(stage);
      TileFragments weights[2];
      float run_sums[kDepth][4 * kGroups];
      const auto decode = [&](int turn) {
        const int place = turn % kSlabs * 2 + turn / kSlabs;
        decode_shared_tile<kBits>(stage + tiles + place * tile_bytes(kBits), weights[turn % 2]);
      };
      const auto scale = [&](int turn) {
        const int tile = turn / kSlabs;
        const uint32_t pair =
            kBits <= 4 ? tile_scales(stage + scales[turn % kSlabs / kRun], 0, tile) : bf16_pair(1);
        auto& ready = run_sums[turn / kRun % kDepth];
        pin_sums(ready);
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i) {
          float& sum = sums[i / 4][tile][i % 4];
          sum = fmaf(ready[i], i % 4 < 2 ? low_bf16(pair) : high_bf16(pair), sum);
        }
      };
      decode(0);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool after_run = turn > 0 && turn % kRun == 0;
        if (after_run && kDepth == 1) {
          cute::warpgroup_wait<0>();
          scale(turn - 1);
        }
        start_tile(run_sums[turn / kRun % kDepth], weights[turn % 2],
                   inputs + input_slab_bytes(turn % kSlabs * kGroups) / 16, turn % kRun != 0);
        if (turn > 0) cute::warpgroup_wait<1>();
        if (after_run && kDepth == 2) scale(turn - 1);
        if (turn + 1 < kTurns) decode(turn + 1);
      }
      cute::warpgroup_wait<0>();
      scale(kTurns - 1);
      ring.release();
      ring.advance();
    }
  }
};

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <int kGroups>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_reply_kernel(const __grid_constant__ CUtensorMap input,
                       const __grid_constant__ ReplyArguments args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  release_successor();
  ReplyBlock<Build<kGroups>> block(args);
  if (block.multiplies()) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    block.multiply();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    block.fetch(input);
  }
#else
  __trap();
#endif
}

template <int kGroups>
void launch_product(const Context& context, int blocks, ReplyArguments args) {
  args.ring_bytes = context.device.shared_bytes;
  launch(context, wgmma_reply_kernel<kGroups>, {dim3(blocks), kThreads, static_cast<size_t>(args.ring_bytes)},
         map_inputs(args.input, args.to.rows, kGroups * kGroupRows), args);
}

}  // namespace

void launch_wgmma_reply(const Context& context, int blocks, ReplyArguments args) {
  const int groups = reply_groups(args.to.rows);
  if (groups == 4) return launch_product<4>(context, blocks, args);
  if (groups == 6) return launch_product<6>(context, blocks, args);
  if (groups == 8) return launch_product<8>(context, blocks, args);
  if (groups == 12) return launch_product<12>(context, blocks, args);
  launch_product<16>(context, blocks, args);
}

}  // namespace bellows::cuda
