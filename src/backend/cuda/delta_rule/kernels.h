#pragma once

#include "backend/cuda/context.h"
#include "backend/cuda/delta_rule/chunks.h"

namespace bellows::cuda::delta {

/// Folds each span's pending rows into its state and, in a reply step, runs its rows.
void fold_and_reply(const Context& context, const StepView& step, const DeltaRuleOp& op);

/// Fills the slab, all chunks at once.
void prepare_chunks(const Context& context, const StepView& step, const DeltaRuleOp& op, const Slab& slab);
/// Takes each state through its chunks of the slab, and writes their output rows.
void carry_states(const Context& context, const StepView& step, const DeltaRuleOp& op, const Slab& slab);

}  // namespace bellows::cuda::delta
