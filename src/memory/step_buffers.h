#pragma once

// The memory that a step works in. Each set is laid out by one constructor, which the planner also runs over
// an empty Arena to learn its size.

#include <vector>

#include "arch/model.h"
#include "backend/arena.h"
#include "backend/ops/drafting.h"
#include "memory/gap.h"

namespace bellows {

/// The start of a buffer that was sized for its widest use.
template <typename Rows>
Rows narrowed(Rows rows, int width) {
  return {width > 0 ? rows.data : nullptr, width};
}

/// What the draft models need beyond the target's buffers, which they borrow. They leave its `normed` alone.
struct DraftActivations {
  Operand taps;  // in the memory of the logits, which are made after these are used
  FloatRows rotation;
  DraftChain* chains = nullptr;  // [sequences]
  DraftRows block;               // the drafter's rows
  DraftRows link;                // the MTP head's
  Operand link_hidden;

  // Reply rows only.
  Operand normed;
  Operand convolved;
  FloatRows convolution;
  FloatRows selector;
  float* selector_keys = nullptr;
};

/// The arrays of a RouteOp.
struct RouterActivations {
  FloatRows logits;
  int32_t* choices = nullptr;
  FloatRows weights;
};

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
  RouterActivations router;  // null in a dense model
  Operand engram_normed;
  FloatRows engram_value;
  FloatRows logits;  // reply rows only
  Token* tokens = nullptr;
  DraftActivations drafts;  // null without a draft model

  std::vector<Gap> prompt_only;  // the parts of the arena that no reply step touches
};

/// What the host prepares for a step. The same layout over pinned and over device memory lets one copy carry
/// it all. Lists of varying length follow it in the block.
struct StepInputs {
  StepInputs(const Model& model, int rows, int sequences, Arena& arena);

  /// The masks, logit edits and context ids are all indexed from where the lists begin.
  template <typename T>
  [[nodiscard]] const T* list() const {
    return static_cast<const T*>(lists);
  }

  SequenceSpan* spans = nullptr;
  int32_t* row_sequence = nullptr;
  Token* tokens = nullptr;
  RowSampling* sampling = nullptr;
  DraftRequest* draft_requests = nullptr;
  FloatRows embeddings;
  FloatRows rotation;
  std::vector<FloatRows> ngrams;  // for each layer with Engram, in order: a row of each table, side by side
  const void* lists = nullptr;
};

/// The most that a step's StepInputs and their lists take.
size_t step_input_bytes(const Model& model, const StepLimits& limits, RowClass row_class);

}  // namespace bellows
