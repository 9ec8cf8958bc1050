#include "backend/cpu/far_cache.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "backend/cpu/cache_rows.h"

namespace bellows::cpu {
namespace {

constexpr uint32_t kEmpty = 0;

/// A selected block that lives in a host frame.
struct HostRead {
  uint32_t tag;
  const std::byte** source;  // its host row, until it is found in the cache
};

uint32_t tag_of(int host_frame, const Stream& blocks, int block) {
  const uint32_t page_rows = 1U << blocks.page_shift;
  return 1 + host_frame * page_rows + block % page_rows;
}

/// A FarCache during one step.
class Slots {
 public:
  Slots(const FarCache& cache, size_t row_bytes)
      : cache_(cache), row_bytes_(row_bytes), now_(static_cast<uint32_t>(++cache.counters->clock)) {}

  /// Points the read at its copy, if there is one, which then stays for this step.
  bool find(const HostRead& read) {
    const std::span<const uint32_t> tags(cache_.tags + first_slot(read.tag), FarCache::kWays);
    const auto found = std::ranges::find(tags, read.tag);
    if (found == tags.end()) return false;
    use(&*found - cache_.tags, read);
    return true;
  }

  /// Copies the row over the least recently used of its set, unless this step uses them all.
  void admit(const HostRead& read) {
    const ptrdiff_t first = first_slot(read.tag);
    ptrdiff_t victim = first;
    for (ptrdiff_t slot = first + 1; slot < first + FarCache::kWays; ++slot) {
      if (age(slot) > age(victim)) victim = slot;
    }
    if (age(victim) == 0) return;
    std::memcpy(row(victim), *read.source, row_bytes_);
    cache_.tags[victim] = read.tag;
    use(victim, read);
  }

 private:
  [[nodiscard]] ptrdiff_t first_slot(uint32_t tag) const {
    return static_cast<ptrdiff_t>(tag % (cache_.slots / FarCache::kWays)) * FarCache::kWays;
  }
  /// In steps. The clock may wrap around.
  [[nodiscard]] uint32_t age(ptrdiff_t slot) const {
    return cache_.tags[slot] == kEmpty ? UINT32_MAX : now_ - cache_.last_used[slot];
  }
  [[nodiscard]] std::byte* row(ptrdiff_t slot) const { return cache_.rows + slot * row_bytes_; }

  void use(ptrdiff_t slot, const HostRead& read) {
    cache_.last_used[slot] = now_;
    *read.source = row(slot);
  }

  const FarCache& cache_;
  size_t row_bytes_;
  uint32_t now_;
};

/// Returns how many of the reads came from the host.
size_t read_through(const FarCache& cache, size_t row_bytes, std::vector<HostRead> reads) {
  if (cache.slots == 0) return reads.size();
  Slots slots(cache, row_bytes);
  // The hits go first, so that no miss evicts what a later row wants.
  std::erase_if(reads, [&](const HostRead& read) { return slots.find(read); });
  size_t misses = 0;
  for (const HostRead& read : reads) {
    if (slots.find(read)) continue;  // another row has just fetched it
    slots.admit(read);
    ++misses;
  }
  return misses;
}

}  // namespace

std::vector<std::vector<const std::byte*>> fetch_selected_blocks(const StepView& step,
                                                                 const AttentionOp& op) {
  const Stream& stream = op.cache.blocks;
  std::vector<std::vector<const std::byte*>> sources(step.rows);
  std::vector<HostRead> reads;
  for (int row = 0; row < step.rows; ++row) {
    if (step.row_sequence[row] < 0) continue;
    const CacheRows blocks(step, row, stream);
    const int32_t* selected = op.selected + static_cast<ptrdiff_t>(row) * op.shape.top_blocks;
    sources[row].resize(std::min(op.shape.top_blocks, op.shape.far_blocks(position_of(step, row))));
    for (const std::byte*& source : sources[row]) {
      const int block = *selected++;
      source = blocks[block];
      const int32_t entry = step.page_tables[span_of(step, row).table + stream.entry(block)];
      if (entry < 0 && step.row_class == RowClass::Reply)
        reads.push_back({tag_of(~entry, stream, block), &source});
    }
  }
  if (FarCache::Counters* counters = op.far_cache.counters; counters != nullptr && !reads.empty()) {
    counters->reads += reads.size();
    counters->misses += read_through(op.far_cache, stream.row_bytes, std::move(reads));
  }
  return sources;
}

}  // namespace bellows::cpu
