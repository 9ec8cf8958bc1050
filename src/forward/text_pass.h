#pragma once

#include <span>
#include <utility>

#include "forward/observer.h"
#include "forward/weights.h"
#include "memory/cache_pool.h"
#include "memory/far_caches.h"
#include "memory/step_buffers.h"

namespace bellows {

/// The forward pass of every text model, as ops queued on a backend.
class TextPass {
 public:
  enum class Reach : uint8_t {
    Caches,     // as far as the last write to a cache
    FinalNorm,  // all the way to the head's input, which it leaves in Activations::normed
  };

  struct Route {
    Reach reach = Reach::FinalNorm;
    bool taps = false;                    // whether to fill DraftActivations::taps, if there is a drafter
    std::span<const FrameCopies> staged;  // Staging::copies() of a prompt step
    /// The step for the layers under a key budget. Its positions leave out the rows that are not in view.
    StepView in_view;
  };

  /// Where the pass runs, and the memory in which it sums all ranks' parts, if it has to.
  struct Place {
    RankGroup* group = nullptr;
    int rank = 0;
    std::span<std::byte> parts;
  };

  TextPass(const Model& model, const CacheLayout& caches, const FarCaches& far_caches, Weights& weights,
           const Activations& activations, Place place)
      : model_(model),
        caches_(caches),
        far_caches_(far_caches),
        weights_(weights),
        buffers_(activations),
        place_(place),
        backend_(place.group->backend(place.rank)) {}

  void run(const StepView& step, const StepInputs& inputs, const Route& route);
  /// Folds the pending rows of the step's spans, which have no rows, into the recurrent state.
  void fold(const StepView& step);

  /// Fills Activations::logits from step.rows of the last run's rows, from `first_row` on.
  void apply_head(const StepView& step, int first_row);

  void observe(Observer observer) { observer_ = std::move(observer); }
  [[nodiscard]] bool observed() const { return observer_ != nullptr; }

 private:
  [[nodiscard]] BoundaryOp boundary_before(size_t layer, const StepInputs& inputs) const;
  [[nodiscard]] DeltaRuleOp delta_rule_op(size_t layer) const;
  [[nodiscard]] AttentionOp attention_op(size_t layer, const StepInputs& inputs) const;
  void attend(const StepView& step, const AttentionOp& op, std::span<const FrameCopies> staged);
  /// From the mixer's output projection to the feed-forward's result.
  void feed_forward(const StepView& step, size_t layer, Operand mixed);
  void reduce(const StepView& step, FloatRows rows);
  void tap(const StepView& step, size_t next_layer);
  void stage_next(std::span<const FrameCopies> staged);
  void report(const StepView& step, size_t layer);

  const Model& model_;
  const CacheLayout& caches_;
  const FarCaches& far_caches_;
  Weights& weights_;
  const Activations& buffers_;
  Place place_;
  Backend& backend_;
  Observer observer_;
};

}  // namespace bellows
