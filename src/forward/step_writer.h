#pragma once

#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "forward/batch.h"
#include "memory/staging.h"
#include "memory/step_buffers.h"

namespace bellows {

/// A block of the spans in view, then StepInputs, then its lists, then the page-table edits.
struct WrittenStep {
  std::span<const std::byte> bytes;
  const SequenceSpan* spans = nullptr;
  const SequenceSpan* view_spans = nullptr;  // null without a key budget
  size_t page_edit_offset = 0;
  int page_edits = 0;
};

/// The host's part of a step.
class StepWriter {
 public:
  StepWriter(const Model& model, Shortlist shortlist, CachePool& pool, WorkerPool& workers)
      : model_(model), shortlist_(shortlist), pool_(pool), workers_(workers) {}

  /// Begins the batch's step in its sequences, and writes all that the device needs into `block`,
  /// padded to `size`. A prompt step brings its `staging`.
  WrittenStep write(const Batch& batch, StepSize size, std::span<std::byte> block,
                    Staging* staging = nullptr);

 private:
  void map_pages(const Batch& batch, Staging* staging);
  void write_spans(const Batch& batch, const StepInputs& inputs) const;
  static void write_view_spans(const Batch& batch, std::span<const SequenceSpan> spans, SequenceSpan* out);
  void write_row(const Batch& batch, int index, const StepInputs& inputs) const;
  void write_lists(const Batch& batch, const StepInputs& inputs, Arena& arena) const;

  const Model& model_;
  Shortlist shortlist_;
  CachePool& pool_;
  WorkerPool& workers_;
  std::vector<PageTable*> tables_;
  std::vector<PageTableEdit> page_edits_;
};

}  // namespace bellows
