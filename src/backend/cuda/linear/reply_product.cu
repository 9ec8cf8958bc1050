// The product for 1 to 128 reply rows. The weights are the tensor cores' A operand and are read exactly once.
//
// Each block works through its pieces (work_plan.h) with a ring of stages in shared memory, one record and
// its columns of the input in each. One warp fetches weights, starting before the previous kernel has ended;
// one fetches inputs; eight multiply, a strip each. Codes enter the tensor cores as exact integers, and each
// slab's sums are scaled in fp32.

#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/results.cuh"
#include "backend/cuda/linear/tile_decoder.cuh"
#include "base/error.h"

namespace bellows::cuda {
namespace {

constexpr int kWeightWarp = kPanelStrips;
constexpr int kInputWarp = kPanelStrips + 1;
constexpr int kThreads = (kPanelStrips + 2) * kWarp;
constexpr int kMaxStages = 12;
constexpr int kGroupRows = 8;  // input rows in one mma
constexpr int kSlabRowBytes = kSlabColumns * sizeof(Bf16);

struct Arguments {
  const Piece* pieces;
  const int32_t* first_pieces;
  int32_t* arrivals;
  float* slots;  // [piece, row, kPanelRows]
  Operand input;
  ProductOut out;
  int rows;
  int ring_bytes;
};

struct Barriers {
  Barrier filled[kMaxStages];
  Barrier drained[kMaxStages];
};

/// One warp's place in the ring. A stage holds the input's slabs, then the record.
struct Ring {
  Barriers& barriers;
  int stage_bytes;
  int stages;
  int stage = 0;
  int parity = 0;

  [[nodiscard]] __device__ std::byte* data() const {
    return dynamic_shared<std::byte>() + stage * stage_bytes;
  }
  [[nodiscard]] __device__ Barrier& filled() const { return barriers.filled[stage]; }
  [[nodiscard]] __device__ Barrier& drained() const { return barriers.drained[stage]; }
  __device__ void wait_for_room() const { drained().wait(parity ^ 1); }

  __device__ void advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

constexpr int input_bytes(int groups, int bits) {
  return record_slabs(bits) * groups * kGroupRows * kSlabRowBytes;
}

/// Where 8 columns of an input row are in a slab. The exchange of chunks keeps ldmatrix free of bank
/// conflicts.
__device__ __forceinline__ int input_offset(int row, int chunk) {
  return row * kSlabRowBytes + (chunk ^ row % 8) * 16;
}

template <int kGroups>
__device__ void fetch_weights(Ring ring, const Piece* first, const Piece* end, int lane) {
  for (const Piece* next = first; next != end; ++next) {
    const Piece piece = *next;
    for (int record = piece.first_record; record < piece.first_record + piece.records; ++record) {
      ring.wait_for_room();
      ring.filled().stream_in(ring.data() + input_bytes(kGroups, piece.panel.bits),
                              piece.panel.record(record), piece.panel.record_bytes(), lane);
      ring.advance();
    }
  }
  // From now on memory would fall idle, so this is when the next kernels should start to fetch.
  release_successor();
  commit_copies();
  wait_for_copies<0>();
}

template <int kGroups>
__device__ void fetch_inputs(Ring ring, const Piece* first, const Piece* end, const Arguments& args,
                             int lane) {
  const int chunk = lane % 8;
  for (const Piece* next = first; next != end; ++next) {
    const Piece piece = *next;
    if (next == first) wait_for_predecessor();
    for (int record = piece.first_record; record < piece.first_record + piece.records; ++record) {
      ring.wait_for_room();
      for (int slab = 0; slab < record_slabs(piece.panel.bits); ++slab) {
        const int column = record * piece.panel.record_columns() + slab * kSlabColumns + 8 * chunk;
        const bool inside = column < args.input.width;
#pragma unroll
        for (int pass = 0; pass < 2 * kGroups; ++pass) {
          const int row = 4 * pass + lane / 8;
          if (row >= args.rows) break;
          copy_async(ring.data() + slab * kGroups * kGroupRows * kSlabRowBytes + input_offset(row, chunk),
                     args.input.row<Bf16>(row) + (inside ? column : 0), inside);
        }
      }
      ring.filled().arrive_after_copies();
      ring.advance();
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

/// sums += the strip's part of one slab. `tiles` and `scales` are the strip's own.
template <int kBits, int kGroups>
__device__ __forceinline__ void multiply_slab(const std::byte* inputs, const std::byte* tiles,
                                              const std::byte* scales, int lane,
                                              float (&sums)[kGroups][2][4]) {
  // Both tiles share each load of the input, unless the sums leave no registers for that.
  constexpr int kTogether = kGroups <= 12 ? 2 : 1;
#pragma unroll
  for (int first = 0; first < 2; first += kTogether) {
    TileFragments weights[kTogether];
    float factors[kTogether][2];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      decode_tile<kBits>(tiles + (first + i) * tile_bytes(kBits), lane, weights[i]);
      if constexpr (kBits <= 4) {
        const uint32_t pair = tile_scales(scales, lane, first + i);
        factors[i][0] = low_bf16(pair);
        factors[i][1] = high_bf16(pair);
      } else {
        factors[i][0] = factors[i][1] = 1;
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float slab_sums[kTogether][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t x[4];
        load_matrices(
            x, inputs + group * kGroupRows * kSlabRowBytes + input_offset(lane % 8, 4 * half + lane / 8));
#pragma unroll
        for (int i = 0; i < 2 * kTogether; ++i) {
          const int step = i / kTogether;
          mma_bf16(slab_sums[i % kTogether], weights[i % kTogether][2 * half + step], x[2 * step],
                   x[2 * step + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTogether; ++i) {
        float& sum = sums[group][first + i / 4][i % 4];
        sum = fmaf(slab_sums[i / 4][i % 4], factors[i / 4][i % 4 / 2], sum);
      }
    }
  }
}

template <int kBits, int kGroups>
__device__ __forceinline__ void multiply_piece(Ring& ring, const Piece& piece, int strip, int lane,
                                               float (&sums)[kGroups][2][4]) {
  const bool active = strip < piece.panel.strips();
  const int tiles = input_bytes(kGroups, kBits) + piece.panel.tile_offset(strip, 0, 0);
  const int scales = input_bytes(kGroups, kBits) + piece.panel.scale_offset(strip, 0);
  const int scale_step = piece.panel.scale_offset(0, 1);
#pragma unroll 1
  for (int left = piece.records; left > 0; --left) {
    ring.filled().wait(ring.parity);
    if (active) {
#pragma unroll(kGroups <= 2 ? 2 : 1)
      for (int slab = 0; slab < record_slabs(kBits); ++slab) {
        multiply_slab<kBits>(ring.data() + slab * kGroups * kGroupRows * kSlabRowBytes,
                             ring.data() + tiles + slab * 2 * tile_bytes(kBits),
                             ring.data() + scales + slab * scale_step, lane, sums);
      }
    }
    __syncwarp();
    if (lane == 0) ring.drained().arrive();
    ring.advance();
  }
}

__device__ __forceinline__ float* slot_address(const Arguments& args, int piece, int row, int panel_row) {
  return args.slots + (piece * args.rows + row) * kPanelRows + panel_row;
}

template <int kGroups>
__device__ __forceinline__ void write_piece(const Arguments& args, const Piece& piece, int index, int strip,
                                            int lane, const float (&sums)[kGroups][2][4]) {
  const int panel_row = strip * kStripRows + lane / 4 * 4;
  const int first_row = computed_here(lane % 4 * 2);
  const float4 scales = row_scales(piece.panel, panel_row);
  const bool direct = piece.direct();
  float* out = direct ? result_address<float>(args.out, piece.panel, panel_row, first_row)
                      : slot_address(args, index, first_row, panel_row);
  const int stride = direct ? args.out.stride : kPanelRows;
  if (panel_row >= piece.panel.rows) return;
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int row = i / 2 * kGroupRows + i % 2;
    if (first_row + row < args.rows)
      store(out + row * stride, scales * lane_sums(sums[i / 2][0], sums[i / 2][1], i % 2));
  }
}

/// Adds up the strip's sums of a piece's siblings, in their order. A lane takes kRows rows at once, to have
/// more loads in flight.
template <int kRows>
__device__ __forceinline__ void add_siblings(const Arguments& args, const Piece& piece, int strip, int lane) {
  constexpr int kBatch = 8;
  const int panel_row = strip * kStripRows + lane % 8 * 4;
  for (int first_row = lane / 8; first_row < args.rows; first_row += 4 * kRows) {
    float4 gates[kRows] = {};
    float4 sums[kRows] = {};
    for (int first = 0; first < piece.siblings; first += kBatch) {
      float4 parts[kRows][kBatch];
#pragma unroll
      for (int i = 0; i < kRows * kBatch; ++i) {
        const int row = first_row + 4 * (i / kBatch);
        const int sibling = first + i % kBatch;
        const auto* slot = reinterpret_cast<const float4*>(
            slot_address(args, piece.first_sibling + sibling, row, panel_row));
        parts[i / kBatch][i % kBatch] = row < args.rows && sibling < piece.siblings ? __ldcg(slot) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kRows * kBatch; ++i) {
        if (first + i % kBatch < piece.gate_siblings) {
          gates[i / kBatch] = gates[i / kBatch] + parts[i / kBatch][i % kBatch];
        } else {
          sums[i / kBatch] = sums[i / kBatch] + parts[i / kBatch][i % kBatch];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + 4 * i;
      if (row >= args.rows || panel_row >= piece.panel.rows) break;
      if (piece.gate_siblings == 0) {
        write_floats(result_address<float>(args.out, piece.panel, panel_row, row), piece.panel, panel_row,
                     sums[i]);
      } else {
        store_bf16(result_address<Bf16>(args.out, piece.panel, panel_row, row), silu(gates[i]) * sums[i]);
      }
    }
  }
}

/// Counts the block's pieces as ended for this strip, a lane for each, and adds up those that were the last.
template <int kGroups>
__device__ __forceinline__ void finish_pieces(const Arguments& args, const Piece* first, const Piece* end,
                                              int strip, int lane) {
  __syncwarp();
  for (const Piece* batch = first; batch < end; batch += kWarp) {
    bool last = false;
    if (batch + lane < end) {
      const Piece piece = batch[lane];
      if (!piece.direct() && strip < piece.panel.strips()) {
        int32_t* arrivals = args.arrivals + piece.first_sibling * kPanelStrips + strip;
        last = arrive_in_order(arrivals) == piece.siblings - 1;
        if (last) *arrivals = 0;
      }
    }
    __syncwarp();
    for (unsigned lanes = __ballot_sync(kAllLanes, last); lanes != 0; lanes &= lanes - 1) {
      const Piece piece = batch[__ffs(static_cast<int>(lanes)) - 1];
      add_siblings<kGroups <= 4 ? 1 : 3>(args, piece, strip, lane);
    }
  }
}

/// With one group, two blocks leave room for a small kernel between them; with four, two blocks still fit.
constexpr int register_limit(int groups) {
  if (groups == 1) return 64;
  return groups <= 4 ? 96 : 168;
}

template <int kGroups>
__global__ void __maxnreg__(register_limit(kGroups)) reply_product_kernel(const Arguments args) {
  __shared__ Barriers barriers;
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const Piece* first = args.pieces + args.first_pieces[blockIdx.x];
  const Piece* end = args.pieces + args.first_pieces[blockIdx.x + 1];
  if (threadIdx.x < kMaxStages) {
    barriers.filled[threadIdx.x].init(2 * kWarp);
    barriers.drained[threadIdx.x].init(kPanelStrips);
  }
  int stage_bytes = 0;
  for (const Piece* piece = first + lane; piece < end; piece += kWarp) {
    stage_bytes = max(stage_bytes,
                      round_up(input_bytes(kGroups, piece->panel.bits) + piece->panel.record_bytes(), 128));
  }
  stage_bytes = __reduce_max_sync(kAllLanes, stage_bytes);
  Ring ring{barriers, stage_bytes, min(kMaxStages, args.ring_bytes / stage_bytes)};
  __syncthreads();

  if (warp == kWeightWarp) return fetch_weights<kGroups>(ring, first, end, lane);
  if (warp == kInputWarp) return fetch_inputs<kGroups>(ring, first, end, args, lane);

  for (const Piece* next = first; next != end; ++next) {
    float sums[kGroups][2][4] = {};
    with_bits(next->panel.bits,
              [&](auto bits) { multiply_piece<bits.value>(ring, *next, warp, lane, sums); });
    // The inputs came after the predecessor's end, so the output is free to be written.
    if (warp < next->panel.strips())
      write_piece(args, Piece(*next), static_cast<int>(next - args.pieces), warp, lane, sums);
  }
  finish_pieces<kGroups>(args, first, end, warp, lane);
}

template <int kGroups>
void launch_product(const Context& context, int blocks, Arguments args) {
  // With few rows the next product's block shares the multiprocessor, to fetch while this one ends.
  constexpr int kSharingRingBytes = 96 * 1024;
  args.ring_bytes = kGroups <= 4 ? kSharingRingBytes : context.device.shared_bytes - 256;
  launch(context, reply_product_kernel<kGroups>,
         {dim3(blocks), kThreads, static_cast<size_t>(args.ring_bytes)}, args);
}

}  // namespace

size_t reply_scratch_bytes(size_t panels, int rows) {
  return WorkPlan::max_pieces(panels) * rows * kPanelRows * sizeof(float);
}

void multiply_reply(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                    ProductOut out) {
  require(rows <= kMaxReplyRows, "a step has {} reply rows, more than {}", rows, kMaxReplyRows);
  const Arguments args{.pieces = linear.pieces,
                       .first_pieces = linear.first_pieces,
                       .arrivals = linear.arrivals,
                       .slots = ScratchLayout(context.scratch)
                                    .take<float>(static_cast<size_t>(linear.piece_count) * rows * kPanelRows),
                       .input = input,
                       .out = out,
                       .rows = rows};
  const int groups = ceil_div(rows, kGroupRows);
  if (groups <= 1) return launch_product<1>(context, linear.blocks, args);
  if (groups <= 2) return launch_product<2>(context, linear.blocks, args);
  if (groups <= 4) return launch_product<4>(context, linear.blocks, args);
  if (groups <= 6) return launch_product<6>(context, linear.blocks, args);
  if (groups <= 8) return launch_product<8>(context, linear.blocks, args);
  if (groups <= 12) return launch_product<12>(context, linear.blocks, args);
  launch_product<16>(context, linear.blocks, args);
}

}  // namespace bellows::cuda
