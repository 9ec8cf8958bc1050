// Finds each selected block of a reply step, and brings those in host frames into the FarCache. A warp serves
// one block at a time, and warps settle who has a slot by compare-and-swap on its `last_used` word:
//
//   an earlier step     free to be kept or evicted
//   kClaimed | tag      being given to that tag
//   this step           in use, and its tag is final
//
// A slot's row may still be on its way when another warp points at it, but it is read only by the next
// kernel.

#include <algorithm>

#include "backend/cuda/attention/parts.h"
#include "backend/cuda/device_math.cuh"
#include "backend/cuda/launch.cuh"

namespace bellows::cuda {
namespace {

constexpr int kWarps = 8;
constexpr uint32_t kClaimed = 1U << 31;
constexpr int kWays = FarCache::kWays;

enum class Outcome : uint8_t { Hit, Admitted, NoRoom, Contended };

struct Placement {
  Outcome outcome = Outcome::NoRoom;
  int slot = 0;
};

__device__ int lane() { return static_cast<int>(threadIdx.x) % kWarp; }

/// One slot as a lane saw it.
class Way {
 public:
  static constexpr uint32_t kUnusable = 0;
  static constexpr uint32_t kMatch = UINT32_MAX / kWays;

  __device__ Way(const FarCache& cache, int slot, uint32_t now)
      : tag_(cache.tags + slot), word_(cache.last_used + slot), now_(now), seen_word_(*word_) {
    __threadfence();  // the tag must be at least as new as the word
    seen_tag_ = (seen_word_ & kClaimed) != 0 ? seen_word_ & ~kClaimed : *tag_;
  }

  /// The slot that holds the tag comes first, then the least recently used.
  [[nodiscard]] __device__ uint32_t preference(uint32_t tag) const {
    if (seen_tag_ == tag) return kMatch;
    return in_use() ? kUnusable : min((now_ - seen_word_) & ~kClaimed, kMatch - 1);
  }

  /// Keeps the slot for the tag until the step ends.
  [[nodiscard]] __device__ Outcome take(uint32_t tag) const {
    if (seen_tag_ == tag) return in_use() || replace_word(now_) ? Outcome::Hit : Outcome::Contended;
    if (!replace_word(kClaimed | tag)) return Outcome::Contended;
    *tag_ = tag;
    __threadfence();
    *word_ = now_;
    return Outcome::Admitted;
  }

 private:
  [[nodiscard]] __device__ bool in_use() const { return seen_word_ == now_ || (seen_word_ & kClaimed) != 0; }

  [[nodiscard]] __device__ bool replace_word(uint32_t word) const {
    return atomicCAS(const_cast<uint32_t*>(word_), seen_word_, word) == seen_word_;
  }

  volatile uint32_t* tag_;
  volatile uint32_t* word_;
  uint32_t now_;
  uint32_t seen_word_;
  uint32_t seen_tag_;
};

/// A warp loses a slot only to one that puts it in use, so it tries at most kWays + 1 times.
__device__ __forceinline__ Placement place(const FarCache& cache, uint32_t tag, uint32_t now) {
  if (cache.slots == 0) return {};
  const int first_slot = static_cast<int>(tag % (cache.slots / kWays)) * kWays;
  while (true) {
    const Way way(cache, first_slot + lane() % kWays, now);
    const uint32_t best =
        __reduce_max_sync(kAllLanes, lane() < kWays ? way.preference(tag) * kWays + lane() : 0);
    if (best / kWays == Way::kUnusable) return {};
    const int chosen = static_cast<int>(best % kWays);
    const int own = lane() == chosen ? static_cast<int>(way.take(tag)) : 0;
    const auto outcome = static_cast<Outcome>(__shfl_sync(kAllLanes, own, chosen));
    if (outcome != Outcome::Contended) return {outcome, first_slot + chosen};
  }
}

/// The bus is slow to answer, so a lane asks for many pieces before it stores any.
__device__ __forceinline__ void copy_row(std::byte* to, const std::byte* from, int bytes) {
  constexpr int kPieces = 8;
  constexpr int kStride = kWarp * sizeof(uint4);
  for (int first = lane() * static_cast<int>(sizeof(uint4)); first < bytes; first += kPieces * kStride) {
    uint4 pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (first + i * kStride < bytes) pieces[i] = load<uint4>(from + first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (first + i * kStride < bytes) store(to + first + i * kStride, pieces[i]);
    }
  }
}

__device__ __forceinline__ void count(uint64_t* counter, int amount) {
  if (lane() == 0 && amount > 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(amount));
  }
}

/// The grid is (blocks that share a row's selection, rows).
__global__ void __launch_bounds__(kWarps* kWarp)
    fetch_kernel(StepView step, AttentionOp op, const std::byte** far_rows) {
  release_successor();
  const int row = static_cast<int>(blockIdx.y);
  const int sequence = step.row_sequence[row];
  const SequenceSpan span = step.spans[max(sequence, 0)];
  const int blocks = sequence < 0 ? 0 : selected_blocks(op.shape, span.position + row - span.first_row);
  // Other idle blocks make room at once.
  if (blocks == 0 && (blockIdx.x != 0 || row != 0)) return;
  wait_for_predecessor();

  const FarCache& cache = op.far_cache;
  const Stream& stream = op.cache.blocks;
  int reads = 0;
  int misses = 0;
  for (int i = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarp); i < blocks;
       i += static_cast<int>(gridDim.x) * kWarps) {
    const uint32_t now = static_cast<uint32_t>(cache.counters->clock + 1) & ~kClaimed;
    const int block = op.selected[row * op.shape.top_blocks + i];
    const int32_t entry = step.page_tables[span.table + stream.entry(block)];
    const std::byte* source = step.page(entry) + stream.offset(block);
    if (entry < 0) {
      const uint32_t tag = 1 + (~entry << stream.page_shift) + (block & ((1 << stream.page_shift) - 1));
      const Placement placement = place(cache, tag, now);
      ++reads;
      misses += placement.outcome == Outcome::Hit ? 0 : 1;
      if (placement.outcome != Outcome::NoRoom) {
        std::byte* copy = cache.rows + static_cast<size_t>(placement.slot) * stream.row_bytes;
        if (placement.outcome == Outcome::Admitted) copy_row(copy, source, stream.row_bytes);
        source = copy;
      }
    }
    if (lane() == 0) far_rows[row * op.shape.top_blocks + i] = source;
  }
  count(&cache.counters->reads, reads);
  count(&cache.counters->misses, misses);
}

}  // namespace

void fetch_far_rows(const Context& context, const StepView& step, const AttentionOp& op,
                    const std::byte** far_rows) {
  const int share = ceil_div(2 * context.device.multiprocessors, step.rows);
  const dim3 blocks(std::min(share, ceil_div(op.shape.top_blocks, kWarps)), step.rows);
  launch(context, fetch_kernel, {blocks, dim3(kWarps * kWarp)}, step, op, far_rows);
}

}  // namespace bellows::cuda
