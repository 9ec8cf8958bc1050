#pragma once

// Where each cache of a sequence lies in its page table, and which of its pages must exist.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "arch/model.h"
#include "backend/backend.h"
#include "memory/key_budget.h"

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

/// The members of DeltaCache and AttentionCache, a ring of queries, and then the members of DraftCaches.
enum class StreamKind : uint8_t {
  State,
  Conv,
  Log,
  Tokens,
  IndexTokens,
  Blocks,
  IndexBlocks,
  Queries,
  DrafterTokens,
  MtpTokens,
  MtpWaiting,
};

/// Such a stream may hold zeros in place of its rows, at no cost but worse drafts.
constexpr bool serves_drafts(StreamKind kind) { return kind >= StreamKind::DrafterTokens; }

struct StreamRule {
  Stream stream;
  int layer = 0;  // of the model that it serves
  StreamKind kind = StreamKind::State;
  Retention retention = Retention::Fixed;
  int extent = 0;
  int ahead = 0;          // rows past its own that a step may write
  bool budgeted = false;  // ops read it through a PageView, whose pages alone must be on the device

  /// The pages that a step of `rows` rows from `position` may read or write. One of no rows writes nothing.
  [[nodiscard]] PageRange pages(int position, int rows) const;
  /// The most pages held at once on the way to `length` positions, in steps of at most `step_rows`.
  [[nodiscard]] int peak_pages(int length, int step_rows) const;
  /// The pages that a point saved at `position` holds. Its log is empty.
  [[nodiscard]] PageRange saved_pages(int position) const {
    return kind == StreamKind::Log ? PageRange{} : pages(position, 0);
  }
  /// The pages before this one hold only committed rows, so they never change again.
  [[nodiscard]] int finished_pages(int position) const;
  /// Whether ops can read its finished pages from the host.
  [[nodiscard]] bool spills() const { return kind == StreamKind::Blocks; }
};

using LayerCache = std::variant<DeltaCache, AttentionCache>;

/// The draft models' contexts, by position. A step may write kMaxReplyRowsPerSequence rows past its own, even
/// beyond the context's end.
struct DraftCaches {
  static constexpr int kWaitingRows = kMaxReplyRowsPerSequence + 1;

  std::vector<AttentionCache> drafter;  // by layer
  AttentionCache mtp;                   // row p is made from token p and the target's state at p - 1
  int mtp_window = 0;                   // the head's own or, if it has none, the key budget
  /// The target's latest states, fp32 [width], one of which waits for its next token. That of position p is
  /// in row p % kWaitingRows.
  Stream mtp_waiting;
};

/// Every page of every stream is one frame, so all caches share a pool that cannot fragment.
struct CacheLayout {
  /// Holds the queries that weigh the history, and those of a reply step that may not be committed.
  static constexpr int kQueryRingRows = KeyBudget::kQueryRows + kMaxReplyRowsPerSequence;

  CacheLayout() = default;
  /// A `kv_budget` above 0 limits what full-attention layers read, unless it covers the context.
  CacheLayout(const Model& model, const StepLimits& step_limits, int cache_element_bytes,
              CacheFormat cache_format = CacheFormat::Native, int kv_budget = 0);

  /// The most frames that a sequence holds at once on its way to `length` positions.
  [[nodiscard]] int peak_frames(int length) const;
  /// How many of those must be on the device. The others may spill to the host.
  [[nodiscard]] int least_frames(int length) const;
  /// The device frames through which a prompt step reads one layer's spilled pages. It is slow with fewer.
  [[nodiscard]] int staging_frames(int length) const;
  /// Those of its frames that are in view under a key budget. Their pages may have host frames as well.
  [[nodiscard]] int viewed_frames(int length) const;
  /// The host frames that such a sequence fills beside a device pool of `frames`, at least least_frames().
  [[nodiscard]] int spilled_frames(int length, int frames) const;

  /// The host frames that saving a point takes at once: the recurrent state and the unfinished pages.
  [[nodiscard]] int copied_frames(int position) const;
  /// Those and its windows: what it holds that a much later point of the same text does not.
  [[nodiscard]] int point_frames(int position) const;

  /// The most page-table edits that one step can need.
  [[nodiscard]] int peak_edits() const { return limits.sequences * table_entries; }
  /// What a frame takes of the host, which serves all ranks.
  [[nodiscard]] size_t host_frame_bytes() const { return ranks * frame_bytes; }
  [[nodiscard]] int step_rows() const { return std::max(limits.prompt_rows, limits.reply_rows); }

  StepLimits limits;
  int element_bytes = 0;  // of the backend's caches
  CacheFormat format = CacheFormat::Native;
  size_t frame_bytes = 0;
  int ranks = 1;          // that each hold such caches for their own heads, in frames of the same numbers
  int table_entries = 0;  // of one sequence
  int log_rows = 0;       // of every DeltaCache
  std::vector<StreamRule> streams;
  std::vector<LayerCache> layers;
  DraftCaches drafts;
  KeyBudget budget;
  /// By layer: fp32 [heads, head_dim], with position p in row p % kQueryRingRows. Only a layer that is under
  /// the budget has one.
  std::vector<std::optional<Stream>> query_rings;
};

}  // namespace bellows
