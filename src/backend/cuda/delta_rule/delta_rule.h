#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/delta_rule.h"

namespace bellows::cuda {

size_t delta_rule_scratch_bytes(const DeltaShape& shape, const StepLimits& limits);
void delta_rule(const Context& context, const StepView& step, const DeltaRuleOp& op);

}  // namespace bellows::cuda
