#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/sampling.h"

namespace bellows::cuda {

size_t sampling_scratch_bytes(int vocabulary, const StepLimits& limits);
void sample(const Context& context, const StepView& step, const SampleOp& op);

}  // namespace bellows::cuda
