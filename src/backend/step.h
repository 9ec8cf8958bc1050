#pragma once

// What every op knows about the step that it serves. Plain data, which kernels take by value.

#include <cstddef>
#include <cstdint>

namespace bellows {

/// A row's class, never the size of its step, picks the arithmetic. A step holds rows of one class.
enum class RowClass : uint8_t {
  /// Many rows at once, all of which will be committed. A row's bits do not depend on how its prompt was cut
  /// into steps, as long as each cut is at a multiple of kPromptAlignment.
  Prompt,
  /// A few rows of each sequence, any prefix of which may be committed. A row's bits depend on nothing but
  /// its own sequence's history: not on the other sequences in its step, nor on how many rows its own has
  /// there.
  Reply,
};

inline constexpr int kPromptAlignment = 64;
inline constexpr int kMaxReplyRows = 128;  // in a step
inline constexpr int kMaxReplyRowsPerSequence = 8;
inline constexpr int kMaxDrafts = kMaxReplyRowsPerSequence - 1;

/// The largest steps that will be run, which size the caches and scratch memory.
struct StepLimits {
  int prompt_rows = 0;
  int reply_rows = 0;
  int reply_rows_per_sequence = 1;
  int sequences = 1;
  int context = 0;  // positions in one sequence
};

/// One sequence's consecutive rows in a step.
struct SequenceSpan {
  int32_t first_row = 0;
  int32_t rows = 0;      // 0 in padding, and in a span that only folds its pending rows
  int32_t position = 0;  // the cache index of its first row: how many rows have been committed
  int32_t pending = 0;   // its last committed reply rows, which the stored recurrent state still lacks
  int32_t table = 0;     // where its page table starts in StepView::page_tables
};

/// One cache of one layer: an array of equal rows for each sequence, cut into pages.
struct Stream {
  int32_t first_entry = 0;  // within a sequence's page table
  int32_t entry_mask = -1;  // a stream that keeps only recent rows uses its entries as a ring
  int32_t page_shift = 0;   // a page holds 2^page_shift rows
  int32_t row_bytes = 0;

  [[nodiscard]] constexpr int entry(int row) const {
    return first_entry + ((row >> page_shift) & entry_mask);
  }
  [[nodiscard]] constexpr int offset(int row) const { return (row & ((1 << page_shift) - 1)) * row_bytes; }
};

/// A ragged batch. Reply steps are recorded once and replayed, so for them an op's host code may read only
/// `row_class`, `rows` and `sequences`, which then count padding; all else is in device memory.
struct StepView {
  RowClass row_class = RowClass::Reply;
  int rows = 0;
  int sequences = 0;
  const SequenceSpan* spans = nullptr;       // device [sequences], in order of rows
  const SequenceSpan* host_spans = nullptr;  // the same in host memory, for prompt steps
  const int32_t* row_sequence = nullptr;     // device [rows]: an index into `spans`, or -1 in padding
  const int32_t* page_tables = nullptr;      // device: n names device frame n, and ~n host frame n
  std::byte* frames = nullptr;               // device
  size_t frame_bytes = 0;
  /// Pinned. Only whole pages of an AttentionCache's `blocks` are ever there, and no op writes them.
  std::byte* host_frames = nullptr;

  [[nodiscard]] constexpr std::byte* page(int32_t entry) const {
    return entry >= 0 ? frames + static_cast<size_t>(entry) * frame_bytes
                      : host_frames + static_cast<size_t>(~entry) * frame_bytes;
  }

  /// A row of a stream. Only rows that the model reads or writes in this step are sure to have a page, and a
  /// row that was never written holds arbitrary bits, NaN included.
  template <typename T>
  [[nodiscard]] constexpr T* cache_row(const SequenceSpan& span, const Stream& stream, int row) const {
    return static_cast<T*>(
        static_cast<void*>(page(page_tables[span.table + stream.entry(row)]) + stream.offset(row)));
  }
};

/// Activations [step.rows, width] in device memory. Rows start on 32-byte boundaries.
struct FloatRows {
  float* data = nullptr;
  int width = 0;

  static constexpr int stride_for(int width) { return (width + 7) / 8 * 8; }
  [[nodiscard]] constexpr int stride() const { return stride_for(width); }
  [[nodiscard]] constexpr float* row(int index) const {
    return data + static_cast<ptrdiff_t>(index) * stride();
  }
};

/// The input of a matrix product, [step.rows, width] without gaps, in the backend's own element type.
struct Operand {
  void* data = nullptr;
  int width = 0;

  template <typename T>
  [[nodiscard]] constexpr T* row(int index) const {
    return static_cast<T*>(data) + static_cast<ptrdiff_t>(index) * width;
  }
};

}  // namespace bellows
