#pragma once

// Where each cache of a sequence lies in its page table, and which of its pages must exist.

#include <algorithm>
#include <cstdint>
#include <variant>
#include <vector>

#include "arch/model.h"
#include "backend/backend.h"

namespace bellows {

/// Pages first to end - 1 of a stream, counted from its row 0.
struct PageRange {
  int first = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - first; }
};

enum class Retention : uint8_t {
  Fixed,    // `extent` rows, for as long as the sequence lives
  Growing,  // a row for each `extent` positions, kept for good
  Recent,   // a row for each position, which the next `extent` positions may read
};

struct StreamRule {
  Stream stream;
  Retention retention = Retention::Fixed;
  int extent = 0;

  /// The pages that a step of `rows` rows from `position` may read or write.
  [[nodiscard]] PageRange pages(int position, int rows) const;
  /// The most pages held at once on the way to `length` positions, in steps of at most `step_rows`.
  [[nodiscard]] int peak_pages(int length, int step_rows) const;
};

using LayerCache = std::variant<DeltaCache, AttentionCache>;

/// Every page of every stream is one frame, so all caches share a pool that cannot fragment.
struct CacheLayout {
  CacheLayout() = default;
  CacheLayout(const Model& model, const StepLimits& step_limits, int cache_element_bytes);

  /// The most frames that a sequence holds at once on its way to `length` positions.
  [[nodiscard]] int peak_frames(int length) const;
  /// The most frames that one step can add to its sequences.
  [[nodiscard]] int peak_new_frames() const;
  [[nodiscard]] int step_rows() const { return std::max(limits.prompt_rows, limits.reply_rows); }

  StepLimits limits;
  size_t frame_bytes = 0;
  int table_entries = 0;  // of one sequence
  std::vector<StreamRule> streams;
  std::vector<LayerCache> layers;
};

}  // namespace bellows
