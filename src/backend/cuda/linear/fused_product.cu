// The product for prompt rows on capability 9.0, over CUTLASS's wgmma and TMA instructions.
//
// A job is one panel times kRows input rows. One thread fills a ring of stages by bulk copies; two warpgroups
// decode the weights into registers, as wgmma's A operand, so they are never written out. Each result is one
// sum in order of columns, whatever kRows is.

#include <algorithm>
#include <array>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/results.cuh"
#include "backend/cuda/linear/strip_reader.cuh"
#include "backend/cuda/linear/wgmma.cuh"

namespace bellows::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroup;  // two multiply, one copies
constexpr int kMaxStages = 8;

struct Arguments {
  const Panel* panels;
  int passes;  // panels in a job: the gate's and its partner, or one
  int jobs;
  int row_tiles;
  int rows;
  int input_width;
  int stages;
  int stage_bytes;
  ProductOut out;
};

constexpr int slab_bytes(int rows) { return rows * kSlabColumns * static_cast<int>(sizeof(Bf16)); }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int kRows>
__device__ __forceinline__ void copy_panel(Ring& ring, const CUtensorMap& inputs, const Panel& panel,
                                           int records, int first_row) {
  const int slabs = record_slabs(panel.bits);
  for (int record = 0; record < records; ++record) {
    ring.wait_for_bulk_room();
    ring.filled().arrive_expecting(slabs * slab_bytes(kRows) + panel.record_bytes());
    auto* signal = reinterpret_cast<uint64_t*>(&ring.filled());
    for (int slab = 0; slab < slabs; ++slab) {
      copy_slab(inputs, (record * slabs + slab) * kSlabColumns, first_row,
                ring.data() + slab * slab_bytes(kRows), ring.filled());
    }
    cute::SM90_BULK_COPY_G2S::copy(panel.record(record), signal, ring.data() + slabs * slab_bytes(kRows),
                                   panel.record_bytes());
    ring.advance();
  }
}

/// Where a warp's tiles and scales are in a stage, which holds the input's slabs and then the record.
struct StripPlace {
  int tiles;
  int scales;
  int scale_step;  // from the first slab's to the second's
};

template <int kBits>
__device__ __forceinline__ void decode_scaled(const std::byte* stage, const StripPlace& place, int slab,
                                              int tile, int lane, TileFragments& weights) {
  decode_tile<kBits>(stage + place.tiles + (2 * slab + tile) * tile_bytes(kBits), lane, weights);
  if constexpr (kBits <= 4)
    scale_tile(weights, tile_scales(stage + place.scales + slab * place.scale_step, lane, tile));
}

/// While the tensor cores multiply one tile, the warp decodes the next. With kBits = 0 the format is looked
/// up for each tile.
template <int kRows, int kBits, bool kWithBlocks = false>
__device__ __forceinline__ void multiply_panel(Ring& ring, const Panel& panel, int records, int strip,
                                               int lane, float (&sums)[2][kRows / 2]) {
  const int bits = kBits != 0 ? kBits : panel.bits;
  const int slabs = record_slabs(bits);
  const StripPlace place{slabs * slab_bytes(kRows) + panel.tile_offset(strip, 0, 0),
                         slabs * slab_bytes(kRows) + panel.scale_offset(strip, 0), panel.scale_offset(0, 1)};
  Ring oldest = ring;  // the stage that the tensor cores may still be reading
  for (auto& tile : sums) pin_sums(tile);
#pragma unroll 1
  for (int index = 0; index < records * slabs; ++index) {
    const int slab = index & (slabs - 1);
    if (slab == 0) ring.wait_for_data();
    const uint64_t inputs = describe_inputs(ring.data() + slab * slab_bytes(kRows));
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      TileFragments weights;
      if constexpr (kWithBlocks) {
        with_format(panel, [&]<typename Format>(Format /*format*/) {
          const StripReader<Format> reader(panel, strip, lane,
                                           record_slabs(Format::kBits) * slab_bytes(kRows));
          reader.rounded(ring.data(), slab, tile, weights);
        });
      } else {
        with_bits(bits, [&](auto known) {
          decode_scaled<known.value>(ring.data(), place, slab, tile, lane, weights);
        });
      }
      start_tile(sums[tile], weights, inputs, true);
      cute::warpgroup_wait<1>();
      if (tile == 0 && slab == 0 && index > 0) oldest.release();
    }
    oldest = ring;
    if (slab == slabs - 1) ring.advance();
  }
  cute::warpgroup_wait<0>();
  for (auto& tile : sums) pin_sums(tile);
  oldest.release();
}

/// A gate's results wait in the output, as bf16, for the same lane to come back with their partners.
template <int kRows>
__device__ __forceinline__ void write_results(const Arguments& args, const Panel& panel, int pass,
                                              int panel_row, int first_row,
                                              const float (&sums)[2][kRows / 2]) {
  if (panel_row >= panel.rows) return;
  const int rows = computed_here(args.rows - first_row);
  const int stride = computed_here(args.out.stride);
  const float4 scales = row_scales(panel, panel_row);
  const auto row_of = [](int i) { return i / 2 * 8 + i % 2; };
  const auto result = [&](int i) {
    return scales * lane_sums(&sums[0][i / 2 * 4], &sums[1][i / 2 * 4], i % 2);
  };

  if (args.passes == 1) {
    float* out = result_address<float>(args.out, panel, panel_row, first_row);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (row_of(i) < rows) write_floats(out + row_of(i) * stride, panel, panel_row, result(i));
    }
    return;
  }

  constexpr int kBatch = 8;  // rows whose gates are read back at once
  Bf16* out = result_address<Bf16>(args.out, panel, panel_row, first_row);
#pragma unroll
  for (int first = 0; first < kRows / 4; first += kBatch) {
    uint2 gates[kBatch] = {};
#pragma unroll
    for (int i = first; i < first + kBatch; ++i) {
      if (pass == 1 && row_of(i) < rows) gates[i - first] = load<uint2>(out + row_of(i) * stride);
    }
#pragma unroll
    for (int i = first; i < first + kBatch; ++i) {
      const uint2 gate = gates[i - first];
      float4 values = result(i);
      if (pass == 1)
        values = values * silu({low_bf16(gate.x), high_bf16(gate.x), low_bf16(gate.y), high_bf16(gate.y)});
      if (row_of(i) < rows) store_bf16(out + row_of(i) * stride, values);
    }
  }
}

/// Calls visit(panel, pass, first row) for the block's jobs. Jobs that run at the same time share their
/// panels.
template <int kRows, typename Visitor>
__device__ __forceinline__ void for_each_panel(const Arguments& args, Visitor visit) {
#pragma unroll 1
  for (int job = static_cast<int>(blockIdx.x); job < args.jobs; job += static_cast<int>(gridDim.x)) {
#pragma unroll 1
    for (int pass = 0; pass < args.passes; ++pass) {
      visit(Panel(args.panels[job / args.row_tiles * args.passes + pass]), pass,
            job % args.row_tiles * kRows);
    }
  }
}

#endif  // __CUDA_ARCH_FEAT_SM90_ALL

template <int kRows, bool kWithBlocks>
__global__ void __launch_bounds__(kThreads, 1)
    fused_product_kernel(const __grid_constant__ CUtensorMap inputs, const Arguments args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  std::byte* shared = dynamic_shared<std::byte>();
  Ring ring(shared + (0U - shared_address(shared)) % kSwizzleBytes, args.stage_bytes, args.stages, 1,
            2 * kWarpgroup);
  wait_for_predecessor();
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
  const int lane = static_cast<int>(threadIdx.x % kWarp);

  if (warp >= kPanelStrips) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 2 * kWarpgroup) {
      for_each_panel<kRows>(args, [&](const Panel& panel, int /*pass*/, int first_row) {
        copy_panel<kRows>(ring, inputs, panel, panel.record_count(args.input_width), first_row);
      });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    for_each_panel<kRows>(args, [&](const Panel& panel, int pass, int first_row) {
      float sums[2][kRows / 2] = {};
      // A warp without a strip must still take part in its warpgroup's instructions.
      const int strip = min(warp, panel.strips() - 1);
      const int records = panel.record_count(args.input_width);
      // ptxas keeps the operands of each copy of the loop in registers of their own, which large tiles lack.
      if constexpr (kRows <= 64 && !kWithBlocks) {
        with_bits(panel.bits, [&](auto bits) {
          multiply_panel<kRows, bits.value>(ring, panel, records, strip, lane, sums);
        });
      } else {
        multiply_panel<kRows, 0, kWithBlocks>(ring, panel, records, strip, lane, sums);
      }
      write_results<kRows>(args, panel, pass, warp * kStripRows + lane / 4 * 4, first_row + lane % 4 * 2,
                           sums);
    });
  }
#else
  __trap();
#endif
}

struct Tiling {
  int rows;
  void (*kernel)(CUtensorMap, Arguments);
};

template <bool kWithBlocks>
std::array<Tiling, 4> tilings() {
  return {{{32, fused_product_kernel<32, kWithBlocks>},
           {64, fused_product_kernel<64, kWithBlocks>},
           {128, fused_product_kernel<128, kWithBlocks>},
           {160, fused_product_kernel<160, kWithBlocks>}}};
}

}  // namespace

void multiply_prompt_fused(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                           ProductOut out) {
  const int passes = linear.gated ? 2 : 1;
  const auto jobs = [&](const Tiling& tiling) {
    return static_cast<int>(linear.panels.size()) / passes * ceil_div(rows, tiling.rows);
  };
  // Jobs run in waves. Decoding the weights bounds how fast a small one can be.
  const auto duration = [&](const Tiling& tiling) {
    return ceil_div(jobs(tiling), context.device.multiprocessors) *
           std::max(tiling.rows + 16, tiling.rows / 2 + 64);
  };
  const Tiling tiling =
      std::ranges::min(linear.with_blocks ? tilings<true>() : tilings<false>(), {}, duration);

  int stage_bytes = 0;
  for (const Panel& panel : linear.panels) {
    const int bytes =
        record_slabs(panel.bits) * slab_bytes(tiling.rows) + panel.record_bytes() + Ring::kBarrierBytes;
    stage_bytes = std::max(stage_bytes, round_up(bytes, kSwizzleBytes));
  }
  const Arguments args{
      .panels = linear.device_panels,
      .passes = passes,
      .jobs = jobs(tiling),
      .row_tiles = ceil_div(rows, tiling.rows),
      .rows = rows,
      .input_width = input.width,
      .stages = std::min(kMaxStages, (context.device.shared_bytes - 2 * kSwizzleBytes) / stage_bytes),
      .stage_bytes = stage_bytes,
      .out = out};
  launch(context, tiling.kernel,
         {dim3(std::min(args.jobs, context.device.multiprocessors)), kThreads,
          static_cast<size_t>(args.stages * stage_bytes + kSwizzleBytes)},
         map_inputs(input, rows, tiling.rows), args);
}

}  // namespace bellows::cuda
