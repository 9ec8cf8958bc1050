#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/attention.h"

namespace bellows::cuda {

void store_keys(const Context& context, const StepView& step, const AttentionOp& op);
void select_blocks(const Context& context, const StepView& step, const AttentionOp& op);
void attend(const Context& context, const StepView& step, const AttentionOp& op);

}  // namespace bellows::cuda
