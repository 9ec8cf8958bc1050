#pragma once

#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "forward/batch.h"
#include "memory/step_buffers.h"

namespace bellows {

/// A block of StepInputs, then the logit edits, then the page-table edits.
struct WrittenStep {
  std::span<const std::byte> bytes;
  const SequenceSpan* spans = nullptr;
  size_t page_edit_offset = 0;
  int page_edits = 0;
};

/// The host's part of a step.
class StepWriter {
 public:
  StepWriter(const Model& model, WorkerPool& workers) : model_(model), workers_(workers) {}

  /// Begins the batch's step in its sequences, and writes all that the device needs into `block`,
  /// padded to `size`.
  WrittenStep write(const Batch& batch, StepSize size, std::span<std::byte> block);

 private:
  void write_spans(const Batch& batch, const StepInputs& inputs);
  void write_row(const Batch& batch, int index, const StepInputs& inputs) const;

  const Model& model_;
  WorkerPool& workers_;
  std::vector<PageTableEdit> page_edits_;
};

}  // namespace bellows
