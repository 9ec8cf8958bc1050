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

std::unique_ptr<Linear> load_linear(const Device& device, const LinearSpec& spec,
                                    std::span<std::byte> memory);
/// A view for reply rows that skips the whole panels from output `first` to `end`. Its plan goes in `memory`.
std::unique_ptr<Linear> without_outputs(const Device& device, const Linear& linear, int first, int end,
                                        std::span<std::byte> memory);
/// `next` is the product that will follow, or null: a hint.
void project(const Context& context, const StepView& step, const Linear& linear, const Linear* next,
             Operand input, ProductOut out);

/// Whether the op's two products can do its norm themselves. The number of rows plays no part.
bool splits_norm(const StepView& step, const HandOverOp& op);
void hand_over_with_split_norm(const Context& context, const StepView& step, const HandOverOp& op,
                               const Linear* next);

}  // namespace bellows::cuda
