#pragma once

// One delta-rule layer with random weights, and sequences that go through it step by step.

#include <memory>
#include <vector>

#include "backend/harness/pages.h"

namespace bellows::test {

struct DeltaProblem {
  /// Memories range from a few tokens to thousands. decay_up and its input are exact in bf16.
  DeltaProblem(const DeltaShape& mixer_shape, const std::vector<int>& lengths);

  /// The contract's formulas in double precision: every sequence's output rows, one after another.
  [[nodiscard]] Values outputs_by_formula() const;

  /// Divides such rows by their gates, which scale an element's error as they scale the element. Without
  /// that, a large gate would hide the rest of its row.
  [[nodiscard]] Values ungated(Values outputs) const;

  DeltaShape shape;
  Values conv;
  Values decay_up;
  Values decay_rate;
  Values decay_bias;
  Values norm;
  std::vector<Values> projected;  // for each sequence, a row for each position
};

/// A sequence's part in a step: its next rows, and then drafts that will be rejected.
struct Turn {
  int sequence = 0;
  int rows = 0;
  int rejected = 0;
};

class Mixer {
 public:
  Mixer(Rig& rig, const DeltaProblem& problem, int prompt_rows, int step_rows = kMaxReplyRowsPerSequence);

  void prompt(const std::vector<Turn>& turns);
  void reply(const std::vector<Turn>& turns, Padding padding = {});
  /// A reply step through one recording, which has room for every sequence's largest turn.
  void replay(const std::vector<Turn>& turns);

  /// The committed rows of every sequence, one after another.
  [[nodiscard]] Values outputs() const;
  [[nodiscard]] const Values& outputs(int sequence) const { return sequences_.at(sequence).outputs; }
  /// After folding the pending rows: a row for each value head.
  Values state(int sequence);

 private:
  struct Progress {
    int pending = 0;
    Values outputs;
  };

  /// Writes the step's input.
  std::vector<SequenceRows> begin(const std::vector<Turn>& turns);
  void commit(const std::vector<Turn>& turns, RowClass row_class);

  Rig& rig_;
  const DeltaProblem& problem_;
  StepLimits limits_;
  DeltaPages pages_;
  DeltaRuleOp op_;
  std::vector<Progress> sequences_;
  StepView recorded_step_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace bellows::test
