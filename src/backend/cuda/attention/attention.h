#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/attention.h"

namespace bellows::cuda {

size_t attention_scratch_bytes(const AttentionShape& shape, const StepLimits& limits);
void store_keys(const Context& context, const StepView& step, const AttentionOp& op);
void select_blocks(const Context& context, const StepView& step, const AttentionOp& op);
void attend(const Context& context, const StepView& step, const AttentionOp& op);

}  // namespace bellows::cuda
