#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "backend/ops/linear.h"

namespace bellows::cuda {

/// Where a product goes: rows of floats, or of bf16 if it is gated.
struct ProductOut {
  void* data = nullptr;
  int stride = 0;  // in elements
};

size_t linear_bytes(const LinearSpec& spec);
size_t linear_scratch_bytes(const Device& device, const LinearSpec& spec, const StepLimits& limits);
std::unique_ptr<Linear> load_linear(const Device& device, const LinearSpec& spec,
                                    std::span<std::byte> memory);
void project(const Context& context, const StepView& step, const Linear& linear, Operand input,
             ProductOut out);

}  // namespace bellows::cuda
