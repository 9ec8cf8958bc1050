#pragma once

#include <cstddef>
#include <map>
#include <optional>

#include "engine/conversation_store.h"
#include "engine/request.h"

namespace bellows {

/// How many tokens past the last point another must lie to be worth its cost.
struct PointSpacing {
  /// For points of this size. Sizes and the cost of reading a token both grow with the model.
  static PointSpacing for_bytes(size_t point_bytes);

  int at_end = 1;  // where a step ends anyway
  int at_cut = 1;  // where a prompt step must be cut, which costs one more pass over the weights
};

/// Where along one request points are taken.
class PointPlaces {
 public:
  /// Nowhere in the prompt.
  PointPlaces() = default;
  /// For a request that goes on from position `start`.
  PointPlaces(const ReuseHints& hints, int start, int prompt_rows, PointSpacing spacing);

  /// Adds a place where another prompt is known to part from this one, unless one lies shortly before it.
  /// Returns the place that serves, which may be behind.
  int add_fork(int position);

  /// The first place that is still ahead.
  [[nodiscard]] std::optional<int> next() const;
  /// Notes that the sequence is here, and says what point to take, if any.
  std::optional<PointKind> reach(int position);

  [[nodiscard]] bool worth_ending_at(int position) const { return position - last_ >= spacing_.at_end; }

 private:
  std::map<int, PointKind> ahead_;
  PointSpacing spacing_;
  int last_ = 0;  // the start, or the last place reached
};

}  // namespace bellows
