// Logits of scattered ids, straight from the head's tiles (linear/layout.h). Each group of four lanes follows
// its own id to the pair of rows that holds it, so that one mma scores eight ids against a span's rows.

#include "backend/cuda/drafting/parts.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/linear/products.h"
#include "backend/cuda/linear/strip_reader.cuh"

namespace bellows::cuda {
namespace {

constexpr int kBlockIds = 8;
constexpr int kWarps = 8;  // they share out the slabs
constexpr int kMostIds = DraftChain::kMostCandidates + Shortlist::kMostContextIds;

/// The candidates come first, then the context's ids. -1 where there is nothing to score.
__device__ Token listed_id(const DraftLogits& scores, int sequence, int index) {
  const DraftChain& chain = scores.chains[sequence];
  if (index < DraftChain::kMostCandidates) {
    const Token candidate = chain.candidates[chain.filled][index];
    return scores.shortlist.has(candidate) ? -1 : candidate;
  }
  index -= DraftChain::kMostCandidates;
  return index < scores.context_id_count(sequence) ? chain.context_ids[index] : -1;
}

/// A lane's view of one row of the head.
template <typename Format>
class HeadRow {
 public:
  __device__ HeadRow(const Panel* panels, Token token, int lane)
      : panel_(panels[token / kPanelRows]),
        row_(token % kPanelRows),
        lane_(row_ % kStripRows / 4 * 4 + lane % 4),
        reader_(panel_, row_ / kStripRows, lane_) {}

  __device__ __forceinline__ void prefetch(int slab) const {
    const std::byte* tile =
        panel_.record(slab / kSlabs) + panel_.tile_offset(row_ / kStripRows, slab % kSlabs, row_ % 4 / 2);
#pragma unroll
    for (int word = 0; word < kBits; word += word_run(kBits)) {
      prefetch_to_l2(tile + 4 * word_place(kBits, lane_, word));
    }
  }

  /// It comes with the other row of its pair.
  __device__ __forceinline__ ExactTile<Format> tile(int slab) const {
    return reader_.exact(panel_.record(slab / kSlabs), slab % kSlabs, row_ % 4 / 2);
  }

  /// Its own two of a tile's sums.
  [[nodiscard]] __device__ float2 own(const float (&sums)[4]) const {
    return row_ % 2 == 0 ? float2{sums[0], sums[1]} : float2{sums[2], sums[3]};
  }

  [[nodiscard]] __device__ float scale() const {
    return panel_.has_row_scales() ? panel_.row_scales[row_] : 1;
  }

 private:
  static constexpr int kBits = Format::kBits;
  static constexpr int kSlabs = record_slabs(kBits);

  Panel panel_;
  int row_;
  int lane_;  // the one whose words these are
  StripReader<Format> reader_;
};

/// A slab's B operands from the lane's own row g, which may be null.
__device__ __forceinline__ void load_inputs(const Bf16* row, int width, int slab, int lane,
                                            uint32_t (&out)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = slab * kSlabColumns + pair_column(lane, 2 * i);
    out[i] = row != nullptr && column < width ? load<uint32_t>(row + column) : 0;
  }
}

/// The grid is (groups of ids, sequences). The chains are from earlier recordings, so the weights can come
/// while the input is still being made. Two blocks fit beside one of the matrix product.
template <typename Format>
__global__ void __maxnreg__(64) score_listed_kernel(StepView step, ScoreListedOp op, const Panel* panels) {
  __shared__ float2 parts[kWarps][kWarp];
  release_successor();
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int sequence = static_cast<int>(blockIdx.y);
  const SequenceSpan span = step.spans[sequence];
  const Token token =
      span.rows > 0 ? listed_id(op.scores, sequence, static_cast<int>(blockIdx.x) * kBlockIds + lane / 4)
                    : -1;
  if (__all_sync(kAllLanes, token < 0)) {
    if (blockIdx.x == 0) wait_for_predecessor();
    return;
  }

  const HeadRow<Format> row(panels, max(token, 0), lane);
  const int slabs = ceil_div(op.input.width, kSlabColumns);
  for (int slab = warp; slab < slabs; slab += kWarps) row.prefetch(slab);
  const float scale = row.scale();
  wait_for_predecessor();

  const Bf16* input = lane / 4 < span.rows ? op.input.row<Bf16>(span.first_row + lane / 4) : nullptr;
  constexpr int kBatch = Format::kInBlocks || Format::kBits == 16 ? 1 : 2;
  float sums[1][4] = {};
#pragma unroll 1
  for (int first = warp; first < slabs; first += kBatch * kWarps) {
    ExactTile<Format> tiles[kBatch][1];
    uint32_t inputs[kBatch][8];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      load_inputs(input, op.input.width, first + i * kWarps, lane, inputs[i]);
      tiles[i][0] = row.tile(min(first + i * kWarps, slabs - 1));
    }
    __syncwarp();  // keeps the compiler from putting off each load until its use
#pragma unroll
    for (int i = 0; i < kBatch; ++i) multiply_exact(tiles[i], inputs[i], sums);
  }
  parts[warp][lane] = row.own(sums[0]);
  __syncthreads();

  // The first two warps each add up one of a lane's two results.
  const int index = lane % 4 * 2 + warp;
  if (warp >= 2 || token < 0 || index >= span.rows) return;
  float logit = 0;
  for (const auto& part : parts) logit += warp == 0 ? part[lane].x : part[lane].y;
  op.scores.logits.row(span.first_row + index)[token] = scale * logit;
}

}  // namespace

void score_listed(const Context& context, const StepView& step, const ScoreListedOp& op) {
  const auto& head = *static_cast<const DeviceLinear*>(op.head);
  with_format(head.panels.front(), [&]<typename Format>(Format /*format*/) {
    launch(context, score_listed_kernel<Format>,
           {dim3(ceil_div(kMostIds, kBlockIds), step.sequences), kWarps * kWarp}, step, op,
           head.device_panels);
  });
}

}  // namespace bellows::cuda
