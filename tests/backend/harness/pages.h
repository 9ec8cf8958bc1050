#pragma once

#include <deque>
#include <vector>

#include "backend/harness/rig.h"

namespace bellows::test {

struct StreamShape {
  int rows = 0;
  int width = 0;  // elements in a row
  int element_bytes = 4;
  int page_rows = 1;    // a power of two
  int live_rows = 0;    // if set, the stream is the smallest ring that holds this many consecutive rows
  int int8_vector = 0;  // if set, rows are in CacheFormat::Int8, with a scale for each this many elements
};

/// What one sequence does in a step. See SequenceSpan.
struct SequenceRows {
  int sequence = 0;  // whose pages
  int position = 0;
  int rows = 0;
  int pending = 0;
};

/// Added at the end of a reply step.
struct Padding {
  int rows = 0;
  int spans = 0;
};

/// The same streams for several sequences, over poisoned frames in shuffled order.
class Pages {
 public:
  Pages(Rig& rig, int sequences, const std::vector<StreamShape>& shapes);

  [[nodiscard]] Stream stream(int index) const { return streams_.at(index); }

  /// The sequences' rows follow one another in the order given.
  StepView step(RowClass row_class, const std::vector<SequenceRows>& sequences, Padding padding = {});
  /// Changes a reply step in device memory, as between two replays. What is left over becomes padding.
  void rewrite(const StepView& step, const std::vector<SequenceRows>& sequences);

  void write(int sequence, const Stream& stream, int first_row, const Values& values);
  [[nodiscard]] Values read(int sequence, const Stream& stream, int first_row, int rows) const;
  void poison(int sequence, const Stream& stream, int first_row, int rows);

  /// Moves the whole pages among every sequence's first `rows` rows to host frames, where only ops can reach
  /// them, and poisons the frames that they leave. Call it once, before the steps that are to see it are
  /// made.
  void move_to_host(const Stream& stream, int rows);

 private:
  /// Rows that are adjacent in device memory.
  struct Run {
    std::byte* device = nullptr;
    int skipped_rows = 0;
    int rows = 0;
  };

  [[nodiscard]] std::vector<Run> runs(int sequence, const Stream& stream, int first_row, int rows) const;
  [[nodiscard]] const StreamShape& shape_of(const Stream& stream) const;
  std::vector<SequenceSpan> write_spans(const StepView& step, const std::vector<SequenceRows>& sequences);

  Rig& rig_;
  std::vector<StreamShape> shapes_;
  std::vector<Stream> streams_;
  int table_entries_ = 0;
  std::vector<int32_t> tables_;
  Buffer host_frames_;
  StepView base_;
  std::deque<std::vector<SequenceSpan>> host_spans_;
};

/// One attention layer's caches for limits.sequences sequences of limits.context positions. If it is sparse,
/// `tokens` and `index_tokens` are rings, just large enough for the largest step.
class AttentionPages : public Pages {
 public:
  AttentionPages(Rig& rig, const AttentionShape& shape, const StepLimits& limits,
                 CacheFormat format = CacheFormat::Native);

  AttentionCache cache;
};

/// An empty cache for the layer's blocks.
FarCache make_far_cache(Rig& rig, const AttentionCache& cache, int slots);

/// One delta-rule layer's state for limits.sequences sequences.
class DeltaPages : public Pages {
 public:
  DeltaPages(Rig& rig, const DeltaShape& shape, const StepLimits& limits);

  DeltaCache cache;
};

}  // namespace bellows::test
