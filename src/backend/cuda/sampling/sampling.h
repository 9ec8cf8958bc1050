#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/sampling.h"

namespace bellows::cuda {

void sample(const Context& context, const StepView& step, const SampleOp& op);

}  // namespace bellows::cuda
