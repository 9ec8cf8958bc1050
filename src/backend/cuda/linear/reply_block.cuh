#pragma once

// What a block does in a product for 1 to 128 reply rows, whichever instructions multiply. The weights are
// the tensor cores' A operand and a launch reads them exactly once.
//
// Each multiprocessor has one block, which works through its pieces (work_plan.h) with a ring of stages: a
// record and its columns of the input in each. One warp fetches weights, starting before the previous kernel
// has ended; one fetches inputs; one is a Scout; the others multiply. Codes enter the tensor cores as exact
// integers, and each group's sums are scaled in fp32.
//
// A Build says how: whether it is kWithBlocks, kGroups of input rows, kTiles of a strip for each multiplying
// warp, kStageAlignment, the kInputArrivals at a stage, kAddedLoads that a lane has in flight while it adds
// siblings, and the functions fetch_inputs and multiply_piece.

#include <algorithm>

#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/reply_sums.cuh"
#include "backend/cuda/linear/ring.cuh"
#include "backend/cuda/linear/scout.cuh"
#include "backend/cuda/linear/tile_formats.h"

namespace bellows::cuda {

inline constexpr int kSlabRowBytes = kSlabColumns * sizeof(Bf16);

struct ReplyArguments {
  const Piece* pieces;
  int block_pieces;
  int ring_bytes;  // with any pieces that are kept before it
  Operand input;
  ReplyOut to;
  Start start;
  LookAhead ahead;
};

/// Needs capability 9.0.
void launch_wgmma_reply(const Context& context, int blocks, ReplyArguments args);

/// For a Linear with a matrix in a block format.
void launch_reply_with_blocks(const Context& context, const DeviceLinear& linear, const ReplyArguments& args);

constexpr int input_slab_bytes(int groups) { return groups * kGroupRows * kSlabRowBytes; }

/// A stage holds the input's slabs, then the record.
template <typename Build>
constexpr int record_offset(int bits) {
  return record_slabs(bits) * input_slab_bytes(Build::kGroups);
}

inline constexpr int kFetchingWarps = 3;

template <typename Build>
inline constexpr int kMultiplyingWarps = 2 * kPanelStrips / Build::kTiles;

/// With wgmma, many rows wait for the scaling, so 128 columns that share a scale get it once. The card's
/// other builds must do likewise, to get the same bits. Other cards' builds for many rows lack the registers.
template <typename Build, typename Visitor>
__device__ __forceinline__ void with_reply_format(const Panel& panel, Visitor visit) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kWholeGroups = !Build::kWithBlocks;
#else
  constexpr bool kWholeGroups = false;
#endif
  if constexpr (kWholeGroups) {
    with_whole_groups(panel, visit);
  } else {
    with_format<Build::kWithBlocks>(panel, visit);
  }
}

template <typename Build>
__device__ void fetch_weights(Ring ring, const Piece* first, const Piece* end, const Start& start, int lane) {
  const Ring first_stage = ring;
  const int stages = ring.stages();
  int turns = 0;
#pragma unroll 1
  for (const Piece* piece = first; piece != end; ++piece) {
    const int bytes = piece->panel.record_bytes();
    const int offset = record_offset<Build>(piece->panel.bits);
    const std::byte* record = piece->panel.record(piece->first_record);
#pragma unroll 1
    for (int left = piece->records; left > 0; --left, ++turns, record += bytes) {
      if (turns < stages && turns >= start.first_paused_stage && !first_stage.has_data())
        __nanosleep(start.pause_ns);
      ring.wait_for_bulk_room();
      stream_in(ring.data() + offset, record, bytes, ring.filled(), lane);
      ring.advance();
    }
  }
}

/// A thread's view of its block. Every thread makes one, and then calls fetch() or multiply().
template <typename Build>
class ReplyBlock {
 public:
  __device__ __forceinline__ explicit ReplyBlock(const ReplyArguments& args)
      : args_(args),
        warp_(own_warp()),
        lane_(static_cast<int>(threadIdx.x % kWarp)),
        first_(kKeepsPieces ? dynamic_shared<Piece>() : stored_pieces()),
        end_(first_ + args.block_pieces),
        ring_(make_ring()) {}

  [[nodiscard]] __device__ bool multiplies() const { return warp_ < kWarps; }

  template <typename Input>
  __device__ __forceinline__ void fetch(const Input& input) {
    if (warp_ == kWarps) fetch_weights<Build>(ring_, first_, end_, args_.start, lane_);
    if (warp_ == kWarps + 1) Build::fetch_inputs(ring_, first_, end_, input, args_.to.rows, lane_);
    if (warp_ == kWarps + 2) {
      prefetch_gains();
      Scout(args_.ahead, first_, end_, lane_).follow(ring_);
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ __forceinline__ void multiply() {
    const int strip = warp_ * Build::kTiles / 2;
    const int tile = warp_ * Build::kTiles % 2;
    for (int index = 0; index < args_.block_pieces && first_[index].records != 0; ++index) {
      const Piece& piece = first_[index];
      float sums[Build::kGroups][Build::kTiles][4] = {};
      with_reply_format<Build>(piece.panel, [&]<typename Format>(Format /*format*/) {
        // A warp without a strip repeats the last, and writes nothing.
        Build::template multiply_piece<Format>(ring_, piece, min(strip, piece.panel.strips() - 1), tile,
                                               lane_, sums);
      });
      // The inputs came after the predecessor's end, so the output is free to be written.
      write_piece(args_.to, Piece(piece), strip * kStripRows + pair_row(lane_, tile, 0), lane_, sums);
    }
#pragma unroll 1
    for (int index = 0; index < args_.block_pieces; ++index) {
      const Piece& piece = first_[index];
      if (piece.adder < 0) continue;
      if (max(+piece.first_run, piece.siblings - piece.first_run) <= 2) {
        add<2>(piece);
      } else {
        add<4>(piece);
      }
    }
  }

 private:
  static constexpr int kWarps = kMultiplyingWarps<Build>;
  static constexpr int kMaxStages = 32;
  /// In shared memory, before the ring. Read from global memory, they miss the L1 cache and hold up the step.
  /// The large stages of more rows have no room to spare.
  static constexpr bool kKeepsPieces = Build::kGroups <= 2;

  __device__ const Piece* stored_pieces() const { return args_.pieces + blockIdx.x * args_.block_pieces; }

  __device__ __forceinline__ static int own_warp() {
    return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
  }

  template <int kBatch>
  __device__ __forceinline__ void add(Piece piece) const {
    // With few siblings, a block may add all rows alone, and for two groups it does so in one pass. For one
    // group that lengthens the code by more than it saves.
    constexpr int kWanted = Build::kGroups != 2 ? Build::kGroups : (kBatch == 2 ? 4 : 1);
    constexpr int kRows = std::min(kWanted, Build::kAddedLoads / (2 * kBatch));
    // Kept from the start, the warp's number would be spilled, and reloaded on the step's critical path.
    add_siblings<Build::kGroups, kRows, kBatch, !Build::kWithBlocks>(args_.to, piece, own_warp(), kWarps,
                                                                     lane_);
  }

  /// Those of a SplitNorm, which the adders would otherwise wait for.
  __device__ __forceinline__ void prefetch_gains() const {
    constexpr int kLineFloats = 32;
    const int row = lane_ * kLineFloats;
    if (args_.to.norm.squares == nullptr || first_->gated) return;
#pragma unroll 1
    for (const Piece* piece = first_; piece != end_; ++piece) {
      if (piece->adder >= 0 && row < piece->panel.rows)
        prefetch_to_l2(args_.to.norm.op.gain + piece->panel.column + row);
    }
  }

  __device__ __forceinline__ Ring make_ring() const {
    const Piece* pieces = stored_pieces();
    const int kept = kKeepsPieces ? args_.block_pieces : 0;
    for (int i = threadIdx.x; i < kept; i += blockDim.x) dynamic_shared<Piece>()[i] = pieces[i];
    int bytes = 0;
#pragma unroll 1
    for (int i = lane_; i < args_.block_pieces; i += kWarp) {
      bytes = max(bytes, record_offset<Build>(pieces[i].panel.bits) + pieces[i].panel.record_bytes());
    }
    bytes = round_up(__reduce_max_sync(kAllLanes, bytes) + Ring::kBarrierBytes, Build::kStageAlignment);
    auto* shared = dynamic_shared<std::byte>();
    const uint32_t start = shared_address(shared);
    const int skipped =
        static_cast<int>(round_up(start + kept * uint32_t{sizeof(Piece)}, Build::kStageAlignment) - start);
    return {shared + skipped, bytes, min(kMaxStages, (args_.ring_bytes - skipped) / bytes),
            kStreamArrivals + Build::kInputArrivals + Scout::kArrivals, kWarps * kWarp};
  }

  const ReplyArguments& args_;
  int warp_;
  int lane_;
  const Piece* first_;
  const Piece* end_;
  Ring ring_;
};

}  // namespace bellows::cuda
