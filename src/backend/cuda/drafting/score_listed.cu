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
        lane_(row_ % kStripRows / 4 * 4 + lane % 4) {}

  __device__ __forceinline__ void prefetch(int slab) const {
#pragma unroll
    for (int word = 0; word < kBits; word += word_run(kBits)) {
      prefetch_to_l2(tile(slab) + 4 * word_place(kBits, lane_, word));
    }
  }

  /// Its products with input rows 2t and 2t + 1 over a slab. `input` is the lane's own row g, or null.
  __device__ __forceinline__ float2 multiply(int slab, const Bf16* input, int width) const {
    const auto pair_at = [&](int pair) {
      const int column = slab * kSlabColumns + pair_column(lane_, pair);
      return input != nullptr && column < width ? load<uint32_t>(input + column) : 0;
    };
    if constexpr (Format::kInBlocks) {
      const StripReader<Format> reader(panel_, row_ / kStripRows, lane_);
      const ExactTile<Format> tiles[1] = {
          reader.exact(panel_.record(slab / kSlabs), slab % kSlabs, row_ % 4 / 2)};
      uint32_t inputs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) inputs[i] = pair_at(2 * i);
      float sums[1][4] = {};
      multiply_exact(tiles, inputs, sums);
      return row_ % 2 == 0 ? float2{sums[0][0], sums[0][1]} : float2{sums[0][2], sums[0][3]};
    } else {
      TileFragments weights;
      decode_tile<kBits>(tile(slab), lane_, weights);
      float sums[4] = {};
#pragma unroll
      for (int step = 0; step < 4; ++step)
        mma_bf16(sums, weights[step], pair_at(4 * step), pair_at(4 * step + 2));
      const float factor = scale(slab);
      return row_ % 2 == 0 ? float2{factor * sums[0], factor * sums[1]}
                           : float2{factor * sums[2], factor * sums[3]};
    }
  }

 private:
  static constexpr int kBits = Format::kBits;
  static constexpr int kSlabs = record_slabs(kBits);

  [[nodiscard]] __device__ const std::byte* tile(int slab) const {
    return panel_.record(slab / kSlabs) + panel_.tile_offset(row_ / kStripRows, slab % kSlabs, row_ % 4 / 2);
  }

  [[nodiscard]] __device__ float scale(int slab) const {
    if constexpr (kBits == 8) return panel_.row_scales[row_];
    if constexpr (kBits == 16) return 1;
    const std::byte* scales =
        panel_.record(slab / kSlabs) + panel_.scale_offset(row_ / kStripRows, slab % kSlabs);
    return low_bf16(load<uint16_t>(scales + sizeof(Bf16) * (row_ % kStripRows)));
  }

  Panel panel_;
  int row_;
  int lane_;  // the one whose words these are
};

/// The grid is (groups of ids, sequences). The chains are from earlier recordings, so the weights can come
/// while the input is still being made.
template <typename Format>
__global__ void __launch_bounds__(kWarps* kWarp)
    score_listed_kernel(StepView step, ScoreListedOp op, const Panel* panels) {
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
  wait_for_predecessor();

  const Bf16* input = lane / 4 < span.rows ? op.input.row<Bf16>(span.first_row + lane / 4) : nullptr;
  float2 sum{};
#pragma unroll(Format::kInBlocks ? 2 : 5)
  for (int slab = warp; slab < slabs; slab += kWarps) {
    const float2 part = row.multiply(slab, input, op.input.width);
    sum = {sum.x + part.x, sum.y + part.y};
  }
  parts[warp][lane] = sum;
  __syncthreads();

  // The first two warps each add up one of a lane's two results.
  const int index = lane % 4 * 2 + warp;
  if (warp >= 2 || token < 0 || index >= span.rows) return;
  float logit = 0;
  for (const auto& part : parts) logit += warp == 0 ? part[lane].x : part[lane].y;
  op.scores.logits.row(span.first_row + index)[token] = logit;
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
