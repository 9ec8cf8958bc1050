#include "engine/point_places.h"

#include <algorithm>
#include <iterator>

namespace bellows {
namespace {

// Volundr 32B reads a token in the time of copying 4 MiB to the host, and a point is wanted about half of the
// time. A pass over its weights takes as long as 200 tokens. With points of 0.45 GB, these give spacings of
// about 220 and 440 tokens.
constexpr size_t kEndBytesPerToken = 2 * kMiB;
constexpr size_t kCutBytesPerToken = kMiB;
constexpr int kLeastCutSpacing = 8;

}  // namespace

PointSpacing PointSpacing::for_bytes(size_t point_bytes) {
  return {.at_end = std::max(1, static_cast<int>(point_bytes / kEndBytesPerToken)),
          .at_cut = std::max(kLeastCutSpacing, static_cast<int>(point_bytes / kCutBytesPerToken))};
}

PointPlaces::PointPlaces(const ReuseHints& hints, int start, int prompt_rows, PointSpacing spacing)
    : spacing_(spacing), last_(start) {
  int previous = start;
  const auto add = [&](int position, PointKind kind) {
    const int least = position == prompt_rows ? spacing.at_end : spacing.at_cut;
    if (position > prompt_rows || position - previous < least) return;
    ahead_[position] = kind;
    previous = position;
  };
  add(hints.system_end, PointKind::Shared);
  add(hints.last_message, PointKind::Prompt);
  add(hints.rewritten_from, PointKind::Prompt);
  // If the next turn parts earlier, the prompt's end is no safer a bet than the reply's.
  add(prompt_rows, hints.rewritten_from > 0 ? PointKind::Reply : PointKind::Prompt);
}

int PointPlaces::add_fork(int position) {
  const auto later = ahead_.upper_bound(position);
  const int previous = later == ahead_.begin() ? last_ : std::prev(later)->first;
  if (position - previous < spacing_.at_cut) return previous;
  ahead_[position] = PointKind::Shared;
  return position;
}

std::optional<int> PointPlaces::next() const {
  if (ahead_.empty()) return std::nullopt;
  return ahead_.begin()->first;
}

std::optional<PointKind> PointPlaces::reach(int position) {
  if (next() != position) return std::nullopt;
  last_ = position;
  return ahead_.extract(position).mapped();
}

}  // namespace bellows
