#include "engine/disk/catalog.h"

#include <algorithm>
#include <set>

namespace bellows::disk {

bool starts_with(PrefixKey key, PrefixKey prefix) {
  return prefix.size() <= key.size() && std::equal(prefix.begin(), prefix.end(), key.begin());
}

bool superseded(size_t length, std::span<const size_t> lengths) {
  constexpr int kLastKept = 3;
  constexpr size_t kLeap = 8;
  return std::ranges::any_of(lengths,
                             [&](size_t other) { return other < length && length < kLeap * other; }) &&
         std::ranges::count_if(lengths, [&](size_t other) { return other > length; }) >= kLastKept;
}

void Catalog::remove(const Digest& point) {
  std::erase_if(points_, [&](const StoredPoint& stored) { return stored.name == point; });
}

std::vector<Digest> Catalog::remove_segment(const Digest& name) {
  segments_.erase(name);
  std::vector<Digest> users;
  for (const StoredPoint& point : points_) {
    if (std::ranges::count(point.segments, name, &SegmentUse::name) > 0) users.push_back(point.name);
  }
  for (const Digest& user : users) remove(user);
  return users;
}

std::vector<Digest> Catalog::remove_unused_segments(std::span<const SegmentUse> also_used) {
  std::set<Digest> used;
  for (const SegmentUse& use : also_used) used.insert(use.name);
  for (const StoredPoint& point : points_) {
    for (const SegmentUse& use : point.segments) used.insert(use.name);
  }
  std::vector<Digest> unused;
  for (const auto& [name, bytes] : segments_) {
    if (!used.contains(name)) unused.push_back(name);
  }
  for (const Digest& name : unused) segments_.erase(name);
  return unused;
}

size_t Catalog::bytes() const {
  size_t total = 0;
  for (const StoredPoint& point : points_) total += point.bytes;
  for (const auto& [name, bytes] : segments_) total += bytes;
  return total;
}

size_t Catalog::bytes(std::span<const SegmentUse> segments) const {
  size_t total = 0;
  for (const SegmentUse& use : segments) total += segments_.at(use.name);
  return total;
}

const StoredPoint* Catalog::longest_prefix(PrefixKey key) const {
  const StoredPoint* longest = nullptr;
  for (const StoredPoint& point : points_) {
    if ((longest == nullptr || point.key.size() > longest->key.size()) && starts_with(key, point.key)) {
      longest = &point;
    }
  }
  return longest;
}

std::vector<SegmentUse> Catalog::shared_segments(PrefixKey key) const {
  std::vector<SegmentUse> best;
  for (const StoredPoint& point : points_) {
    const auto common = static_cast<int>(std::ranges::mismatch(key, point.key).in1 - key.begin());
    std::vector<SegmentUse> shared;
    int begin = 0;
    for (const SegmentUse& use : point.segments) {
      if (2 * (common - begin) < use.end - begin) break;
      begin = std::min(use.end, common);
      shared.push_back({use.name, begin});
    }
    if (begin > (best.empty() ? 0 : best.back().end)) best = std::move(shared);
  }
  return best;
}

std::vector<StoredPoint*> Catalog::points_before(PrefixKey key) {
  std::vector<StoredPoint*> found;
  for (StoredPoint& point : points_) {
    if (starts_with(key, point.key)) found.push_back(&point);
  }
  std::ranges::sort(found, {}, [](const StoredPoint* point) { return point->key.size(); });
  return found;
}

std::vector<StoredPoint*> Catalog::dead_ends_after(const StoredPoint& point) {
  std::vector<StoredPoint*> after;
  for (StoredPoint& other : points_) {
    if (other.key.size() > point.key.size() && starts_with(other.key, point.key)) after.push_back(&other);
  }
  std::vector<StoredPoint*> dead_ends;
  for (StoredPoint* end : after) {
    const auto on_its_way = [&](const StoredPoint* other) {
      return other != end && (starts_with(end->key, other->key) || starts_with(other->key, end->key));
    };
    if (std::ranges::none_of(after, on_its_way)) dead_ends.push_back(end);
  }
  return dead_ends;
}

}  // namespace bellows::disk
