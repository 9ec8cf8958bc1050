#pragma once

// The memory that a step works in. Each set is laid out by one constructor, which the planner also runs over
// an empty Arena to learn its size.

#include <vector>

#include "arch/model.h"
#include "backend/arena.h"

namespace bellows {

/// Device memory for what passes between ops. Layers differ, so a width is that of the widest.
struct Activations {
  Activations(const Model& model, const StepLimits& limits, int operand_element_bytes, Arena& arena);

  FloatRows streams;       // null for a plain residual
  FloatRows coefficients;  // likewise
  FloatRows input;
  Operand normed;  // the input of the mixer, the feed-forward and the head in turn
  FloatRows projected;
  Operand queries;
  FloatRows index_queries;
  int32_t* selected = nullptr;
  Operand mixed;
  FloatRows mixer_out;
  Operand hidden;
  FloatRows feed_forward_out;
  Operand engram_normed;
  FloatRows engram_value;
  FloatRows logits;  // reply rows only
  Token* tokens = nullptr;
};

/// What the host prepares for a step. The same layout over pinned and over device memory lets one copy carry
/// it all. Lists of edits follow it in the block.
struct StepInputs {
  StepInputs(const Model& model, int rows, int sequences, Arena& arena);

  SequenceSpan* spans = nullptr;
  int32_t* row_sequence = nullptr;
  RowSampling* sampling = nullptr;
  FloatRows embeddings;
  FloatRows rotation;
  std::vector<FloatRows> ngrams;  // for each layer with Engram, in order: a row of each table, side by side
};

}  // namespace bellows
