#pragma once

#include <optional>
#include <span>

#include "backend/ranks/rank_group.h"
#include "forward/step_writer.h"
#include "forward/text_pass.h"
#include "memory/plan.h"

namespace bellows {

/// A rank's one allocation, and the plan's parts within it.
struct RankMemory {
  RankMemory(const MemoryPlan& plan, Backend& backend);

  Buffer whole;
  std::span<std::byte> weights, activations, inputs, scratch, parts, tables, far_caches, frames;
};

/// What one rank holds of a model, and how it finds a step in its own memory. The ranks have the same page
/// tables and are given the same inputs.
class RankModel {
 public:
  /// Loads the rank's shard of `model`.
  RankModel(const Model& model, const MemoryPlan& plan, const CachePool& pool, RankGroup& group, int rank,
            const RankMemory& memory, WorkerPool& workers, const Progress& progress);

  /// Uploads a step's inputs, and applies its edits to the page tables.
  void queue_inputs(const WrittenStep& written);
  void empty_far_caches() { backend_.fill_with_zeros(far_caches_.tags_and_last_used); }

  /// Where the inputs of a step of that size are.
  [[nodiscard]] StepInputs inputs(StepSize size) const;
  [[nodiscard]] StepView view(RowClass row_class, StepSize size, const StepInputs& inputs) const;
  /// The step as the layers under a key budget see it.
  [[nodiscard]] StepView in_view(StepView step, const SequenceSpan* host_spans = nullptr) const;

  [[nodiscard]] TextPass& pass() { return pass_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] const Activations& buffers() const { return buffers_; }
  [[nodiscard]] const FarCaches& far_caches() const { return far_caches_; }

 private:
  const Model& model_;
  const MemoryPlan& plan_;
  const RankMemory& memory_;
  Backend& backend_;
  std::byte* host_frames_;
  std::optional<Model> cut_;  // unless there is one rank
  const Model& shard_;
  Weights weights_;
  Activations buffers_;
  FarCaches far_caches_;
  TextPass pass_;
};

}  // namespace bellows
