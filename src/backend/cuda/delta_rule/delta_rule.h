#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/delta_rule.h"

namespace bellows::cuda {

void delta_rule(const Context& context, const StepView& step, const DeltaRuleOp& op);

}  // namespace bellows::cuda
