#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/disk/digest.h"
#include "engine/point_archive.h"

namespace bellows::disk {

/// A point's positions up to `end` are in this segment, from where its previous one ends. The segment may go
/// on.
struct SegmentUse {
  Digest name{};
  int32_t end = 0;
};

struct StoredPoint {
  Digest name{};
  std::vector<Token> key;
  std::vector<SegmentUse> segments;
  size_t bytes = 0;  // of its own file
  int64_t used = 0;  // the least goes first
};

bool starts_with(PrefixKey key, PrefixKey prefix);

/// Whether a conversation's later turns have made a point needless, given the lengths of all the points on
/// the way to its newest, that one included. The last three stay, for a follow-up, a regenerate and an edit.
/// So does one that is far longer than any before it, as the end of a system prompt or a document is.
bool superseded(size_t length, std::span<const size_t> lengths);

/// What a folder holds, and what should go. It touches no file.
class Catalog {
 public:
  void add(StoredPoint point) { points_.push_back(std::move(point)); }
  void add_segment(const Digest& name, size_t bytes) { segments_[name] = bytes; }
  void remove(const Digest& point);
  /// Forgets a segment and the points that need it, and returns those.
  std::vector<Digest> remove_segment(const Digest& name);
  /// Forgets the segments that neither a point nor `also_used` names, and returns them.
  std::vector<Digest> remove_unused_segments(std::span<const SegmentUse> also_used);

  [[nodiscard]] std::span<StoredPoint> points() { return points_; }
  [[nodiscard]] bool has_segment(const Digest& name) const { return segments_.contains(name); }
  [[nodiscard]] size_t bytes() const;
  [[nodiscard]] size_t bytes(std::span<const SegmentUse> segments) const;

  /// The longest point whose key starts `key` or equals it, or null.
  [[nodiscard]] const StoredPoint* longest_prefix(PrefixKey key) const;
  /// The segments that hold the most of the start of `key`, leaving out one that would be mostly waste.
  [[nodiscard]] std::vector<SegmentUse> shared_segments(PrefixKey key) const;
  /// The points whose keys start `key` or equal it, shortest first.
  [[nodiscard]] std::vector<StoredPoint*> points_before(PrefixKey key);
  /// The points that follow `point` directly and that nothing follows: as a rule, replies that the client did
  /// not send back as they were.
  [[nodiscard]] std::vector<StoredPoint*> dead_ends_after(const StoredPoint& point);

 private:
  std::vector<StoredPoint> points_;
  std::map<Digest, size_t> segments_;  // their sizes
};

}  // namespace bellows::disk
