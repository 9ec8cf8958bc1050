#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "engine/point_archive.h"

namespace bellows {

/// Who may want a point, which sets the chance that anyone will.
enum class PointKind : uint8_t {
  Shared,  // other conversations, which start with the same text
  Prompt,  // its conversation's next request, and after that only an edit
  Reply,   // its conversation's next request, if that gives the reply back token for token
};

struct PointLabel {
  PointKind kind = PointKind::Prompt;
  bool in_session = false;
};

/// How many positions two keys have in common at their start.
int common_prefix(PrefixKey first, PrefixKey second);

/// The saved points of all conversations, as a forest in which a point's parent is its longest saved prefix.
/// It knows nothing of memory: it is told when a point must go, and chooses which.
class ConversationStore {
 public:
  using Point = std::shared_ptr<const SavedPoint>;

  struct Match {
    int length = 0;
    Point point;
  };

  /// The longest point whose key starts `key` or equals it. Length 0 if there is none.
  [[nodiscard]] Match longest_prefix(PrefixKey key) const;
  /// The longest start that `key` has in common with any saved prompt, whether or not a point lies there.
  [[nodiscard]] int longest_shared(PrefixKey key) const;

  /// Counts a request, which makes all points older but the one that it resumes from: the one with this key,
  /// if there is one.
  void count_request(PrefixKey resumed);

  /// Enters a key that is not there yet, so that it competes with the others while room is found for its
  /// point. settle() must follow before the next call of anything but evict().
  void propose(PrefixKey key, PointLabel label);
  /// Gives the proposed key its point, or withdraws it if that is null.
  void settle(Point point);

  /// Takes out the point that is worth least. Null if there is none, or if the proposed one is worth less.
  /// Points that pass `goes_last` stay for as long as there are others.
  Point evict(const std::function<bool(const SavedPoint&)>& goes_last = {});

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }

 private:
  struct Entry {
    [[nodiscard]] int length() const { return static_cast<int>(key.size()); }

    std::vector<Token> key;
    Point point;
    PointLabel label;
    int64_t last_request = 0;  // that made it or resumed from it
    Entry* parent = nullptr;
    bool bypassed = false;  // a Reply point whose conversation went on from before it
    // The lengths of the nearest and the furthest Prompt point below it, or 0. Set by measure_descendants().
    int next = 0;
    int tip = 0;
  };

  [[nodiscard]] Entry* deepest(PrefixKey key) const;
  [[nodiscard]] double worth(const Entry& entry) const;
  void measure_descendants();
  void erase(const Entry& entry);

  std::vector<std::unique_ptr<Entry>> entries_;  // shortest first
  Entry* proposed_ = nullptr;
  int64_t requests_ = 0;
};

}  // namespace bellows
