#pragma once

// One block answers questions about a row's ranking without sorting the row. Most answers lie among the first
// few tokens, which are sorted in shared memory. For the others, histograms of counts and weights narrow a
// range of keys until its tokens are few enough to sort. All sums are of integers, so their order does not
// matter.

#include <cfloat>
#include <numbers>

#include "backend/cuda/sampling/bins.cuh"

namespace bellows::cuda::sampling {

inline constexpr int kRankingThreads = 512;
inline constexpr uint64_t kFullWeight = uint64_t{1} << 32;

struct Tally {
  uint64_t weight;
  uint32_t count;

  __device__ Tally operator+(const Tally& other) const {
    return {weight + other.weight, count + other.count};
  }
};

/// A point in the ranking: the first token at which the running count or the running weight is this high.
struct Goal {
  uint64_t weight = UINT64_MAX;
  uint32_t count = UINT32_MAX;

  [[nodiscard]] __device__ bool met_by(const Tally& tally) const {
    return tally.weight >= weight || tally.count >= count;
  }
};

struct Prefix {
  Token last_token = 0;
  uint64_t weight = 0;
};

struct RowLogits {
  const float* logits = nullptr;
  int candidates = 0;
  const Key* leaders = nullptr;
  float temperature = 0;
};

/// Every thread of the block makes the same calls and gets the same answers.
class Ranking {
  static constexpr int kWarps = kRankingThreads / kWarp;
  static constexpr uint32_t kSortable = 4096;

  /// Where a goal was met among a row of cells; `index` is their number if it was not.
  struct Spot {
    int index;
    Tally before;
    Tally through;
  };

  /// Shared memory has fast atomic additions only for 32 bits.
  struct Bin {
    uint32_t count;
    uint32_t weight_low;
    uint32_t weight_high;
  };

 public:
  struct Memory {
    Key sorted[kSortable];
    Bin bins[kBins];
    uint16_t groups[kMaxGroups];
    Tally warp_tallies[kWarps];
    Spot spot;
    uint32_t group_count;
    uint32_t key_count;
  };

  /// `first` is the row's least key. The keys up to `head_end` are likely to be few, and are tried first.
  __device__ Ranking(Memory& memory, const RowLogits& row, Key first, Key head_end)
      : memory_(memory), row_(row), top_logit_(logit_of(first)) {
    constexpr float kWeightlessDepth = 23;  // 2^32 exp(-23) rounds to 0
    whole_ = {first, key_at_depth(kWeightlessDepth)};
    head_ = {first, earlier(head_end, whole_.last)};
    grades_ = Grades(whole_);
  }

  /// The shortest prefix that meets the goal. If none does, only the weight of all tokens.
  __device__ __forceinline__ Prefix find(const Goal& goal) {
    Range range = head_;
    Tally before = {};
    for (bool few = true;;) {
      if (few) {
        if (range == sorted_range_ || sort(range)) {
          const Spot spot = locate(sorted_count_, before, goal, [&](int i) { return sorted_tally(i); });
          if (spot.index < sorted_count_) return {token_of(memory_.sorted[spot.index]), spot.through.weight};
          if (range == whole_) return {.weight = spot.through.weight};
        }
        range = whole_;  // The head was too long or too short. A bin is neither.
      }
      if (range != binned_range_) fill_bins(range);
      const Spot spot = locate(kBins, before, goal, [&](int i) { return bin_tally(i); });
      if (spot.index == kBins) return {.weight = spot.through.weight};
      range = is_graded(range) ? grades_.keys(spot.index, range) : range.bin(spot.index);
      before = spot.before;
      few = spot.through.count - spot.before.count <= kSortable;
    }
  }

  /// The weight of the tokens that each weigh at least `share` of the first.
  __device__ __forceinline__ uint64_t weight_of_heavy(float share) {
    const float least = share * kFullWeight;
    const float depth = 1 - __logf(share);  // with room for rounding
    Tally own = {};
    visit_groups(earlier(whole_.last, key_at_depth(depth)), [&](const Batch& batch) {
#pragma unroll
      for (const float logit : batch.logits) {
        const float token_weight = weight(logit);
        own.weight += static_cast<uint64_t>(token_weight >= least ? token_weight : 0.0F);
      }
    });
    return locate(kRankingThreads, {}, {}, [&](int /*thread*/) { return own; }).through.weight;
  }

 private:
  /// Every later key has a logit at least `depth` temperatures below the first.
  [[nodiscard]] __device__ Key key_at_depth(float depth) const {
    return make_key(fmaxf(top_logit_ - depth * row_.temperature, -FLT_MAX), kLastToken);
  }

  /// A whole number, or NaN for NaN.
  [[nodiscard]] __device__ float weight(float logit) const {
    return rintf(exp2_fast((logit - top_logit_) * exponent_scale_) * kFullWeight);
  }

  [[nodiscard]] __device__ Tally sorted_tally(int i) const {
    return {static_cast<uint64_t>(weight(logit_of(memory_.sorted[i]))), 1};
  }

  [[nodiscard]] __device__ Tally bin_tally(int i) const {
    const Bin& bin = memory_.bins[i];
    return {uint64_t{bin.weight_high} << 32 | bin.weight_low, bin.count};
  }

  /// Lists the groups that may hold a key up to `last`, and returns their number.
  __device__ __forceinline__ int list_groups(Key last) {
    if (thread_ == 0) memory_.group_count = 0;
    __syncthreads();
    for (int group = thread_; group * kGroupTokens < row_.candidates; group += kRankingThreads) {
      if (row_.leaders[group] > last) continue;
      memory_.groups[atomicAdd(&memory_.group_count, 1U)] = static_cast<uint16_t>(group);
    }
    __syncthreads();
    return static_cast<int>(memory_.group_count);
  }

  /// A thread's four logits of each of four groups, loaded at once. NaN stands for a token that is not there.
  struct Batch {
    int slot;  // of the first group in the list
    float logits[16];
  };

  [[nodiscard]] __device__ Token token_at(int slot, int i) const {
    return memory_.groups[slot + i / 4 * kWarps] * kGroupTokens + thread_ % kWarp * 4 + i % 4;
  }

  /// Shares out the groups that may hold a key up to `last`. Starts and ends with a barrier.
  template <typename Work>
  __device__ __forceinline__ void visit_groups(Key last, const Work& work) {
    const int groups = list_groups(last);
    for (int slot = thread_ / kWarp; slot < groups; slot += 4 * kWarps) {
      Batch batch{.slot = slot};
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const Token first = slot + i / 4 * kWarps < groups ? token_at(slot, i) : row_.candidates;
        const int left = row_.candidates - first;
        const auto quad = load<float4>(row_.logits + (left > 0 ? first : 0));
        batch.logits[i] = left > 0 ? quad.x : NAN;
        batch.logits[i + 1] = left > 1 ? quad.y : NAN;
        batch.logits[i + 2] = left > 2 ? quad.z : NAN;
        batch.logits[i + 3] = left > 3 ? quad.w : NAN;
      }
      work(batch);
    }
    __syncthreads();
  }

  /// Calls work(key, logit), in some thread, for each token in the range.
  template <typename Work>
  __device__ __forceinline__ void visit(const Range& range, const Work& work) {
    const float highest = logit_of(range.first);
    const float lowest = logit_of(range.last);
    visit_groups(range.last, [&](const Batch& batch) {
      // Most tokens are turned away without a branch. The rest are read again, from the cache.
      uint32_t likely = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        likely |= batch.logits[i] <= highest && batch.logits[i] >= lowest ? 1U << i : 0U;
      for (; likely != 0; likely &= likely - 1) {
        const Token token = token_at(batch.slot, __ffs(static_cast<int>(likely)) - 1);
        const float logit = row_.logits[token];
        const Key key = make_key(logit, token);
        if (key >= range.first && key <= range.last) work(key, logit);
      }
    });
  }

  [[nodiscard]] __device__ bool is_graded(const Range& range) const {
    return range == whole_ && grades_.exact();
  }

  __device__ __forceinline__ void fill_bins(const Range& range) {
    for (int i = thread_; i < kBins; i += kRankingThreads) memory_.bins[i] = {};
    if (is_graded(range)) {
      const float lowest = logit_of(range.last);
      visit_groups(range.last, [&](const Batch& batch) {
#pragma unroll
        for (const float logit : batch.logits) {
          if (logit >= lowest) add_to_bin(grades_.bin(logit), logit);
        }
      });
    } else {
      const int shift = range.bin_shift();
      visit(range,
            [&](Key key, float logit) { add_to_bin(static_cast<int>((key - range.first) >> shift), logit); });
    }
    binned_range_ = range;
  }

  __device__ __forceinline__ void add_to_bin(int index, float logit) {
    Bin& bin = memory_.bins[index];
    const auto token_weight = static_cast<uint64_t>(weight(logit));
    atomicAdd(&bin.count, 1U);
    const uint64_t sum = token_weight + atomicAdd(&bin.weight_low, static_cast<uint32_t>(token_weight));
    if (sum >> 32 != 0) atomicAdd(&bin.weight_high, static_cast<uint32_t>(sum >> 32));
  }

  /// Returns false if the range has too many tokens.
  __device__ __forceinline__ bool sort(const Range& range) {
    if (thread_ == 0) memory_.key_count = 0;
    visit(range, [&](Key key, float /*logit*/) {
      const uint32_t slot = atomicAdd(&memory_.key_count, 1U);
      if (slot < kSortable) memory_.sorted[slot] = key;
    });
    const bool fits = memory_.key_count <= kSortable;
    sorted_range_ = fits ? range : Range{};
    if (!fits) return false;
    sorted_count_ = static_cast<int>(memory_.key_count);

    // A bitonic network whose comparisons all point the same way, so that it needs no padding.
    for (int run = 1; run < sorted_count_; run *= 2) {
      order_pairs(run, 2 * run - 1);
      for (int distance = run / 2; distance > 0; distance /= 2) order_pairs(distance, distance);
    }
    return true;
  }

  /// Orders each key whose index lacks `bit` with the key at index ^ mask.
  __device__ __forceinline__ void order_pairs(int bit, int mask) {
    for (int pair = thread_;; pair += kRankingThreads) {
      const int low = pair + (pair & -bit);
      if (low >= sorted_count_) break;
      const int high = low ^ mask;
      if (high >= sorted_count_) continue;
      const Key a = memory_.sorted[low];
      const Key b = memory_.sorted[high];
      if (a < b) continue;
      memory_.sorted[low] = b;
      memory_.sorted[high] = a;
    }
    __syncthreads();
  }

  /// `start` plus the tallies of all earlier threads.
  __device__ __forceinline__ Tally sum_before(const Tally& own, Tally start) {
    const int lane = thread_ % kWarp;
    Tally through = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Tally more = {__shfl_up_sync(kAllLanes, through.weight, distance),
                          __shfl_up_sync(kAllLanes, through.count, distance)};
      if (lane >= distance) through = through + more;
    }
    if (lane == kWarp - 1) memory_.warp_tallies[thread_ / kWarp] = through;
    __syncthreads();
    for (int warp = 0; warp < thread_ / kWarp; ++warp) start = start + memory_.warp_tallies[warp];
    return start + Tally{through.weight - own.weight, through.count - own.count};
  }

  /// Adds the cells to `start`, which must not meet the goal, until the sum does.
  template <typename Cell>
  __device__ __forceinline__ Spot locate(int cells, const Tally& start, const Goal& goal, const Cell& cell) {
    const int share = ceil_div(cells, kRankingThreads);
    const int end = min((thread_ + 1) * share, cells);
    Tally own = {};
    for (int i = thread_ * share; i < end; ++i) own = own + cell(i);

    Tally before = sum_before(own, start);
    const Tally through = before + own;
    if (!goal.met_by(through)) {
      if (thread_ == kRankingThreads - 1) memory_.spot = {cells, through, through};
    } else if (!goal.met_by(before)) {
      int i = thread_ * share;
      for (; !goal.met_by(before + cell(i)); ++i) before = before + cell(i);
      memory_.spot = {i, before, before + cell(i)};
    }
    __syncthreads();
    return memory_.spot;
  }

  Memory& memory_;
  const RowLogits row_;
  const float top_logit_;
  const float exponent_scale_ = fminf(std::numbers::log2e_v<float> / row_.temperature, FLT_MAX);
  const int thread_ = static_cast<int>(threadIdx.x);
  Range whole_;
  Range head_;
  Grades grades_;  // of the whole

  // What shared memory holds.
  Range binned_range_;
  Range sorted_range_;
  int sorted_count_ = 0;
};

}  // namespace bellows::cuda::sampling
