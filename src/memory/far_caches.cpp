#include "memory/far_caches.h"

#include <algorithm>

namespace bellows {

FarCaches::FarCaches(const CacheLayout& layout, int slots, Arena& arena, std::vector<Gap> gaps,
                     std::span<std::byte> lent)
    : layers(layout.layers.size()) {
  if (slots == 0) return;
  const auto take_rows = [&](size_t bytes) {
    const auto gap = std::ranges::find_if(gaps, [&](const Gap& each) { return each.bytes >= bytes; });
    if (gap == gaps.end()) return arena.take<std::byte>(bytes);
    gap->bytes -= bytes;
    return lent.empty() ? nullptr : lent.subspan(gap->offset + gap->bytes, bytes).data();
  };

  const auto sparse_layers = std::ranges::count_if(layout.streams, &StreamRule::spills);
  counters = arena.take_bytes(layers.size() * sizeof(FarCache::Counters));
  tags_and_last_used = arena.take_bytes(2 * sparse_layers * Arena::padded(slots * sizeof(uint32_t)));

  auto* all_counters = static_cast<FarCache::Counters*>(static_cast<void*>(counters.data()));
  Arena words(tags_and_last_used);
  for (const StreamRule& rule : layout.streams) {
    if (!rule.spills()) continue;
    layers[rule.layer] = {
        .slots = slots,
        .tags = words.take<uint32_t>(slots),
        .last_used = words.take<uint32_t>(slots),
        .rows = take_rows(Arena::padded(static_cast<size_t>(slots) * rule.stream.row_bytes)),
        .counters = all_counters != nullptr ? all_counters + rule.layer : nullptr};
  }
}

}  // namespace bellows
