#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "backend/ops/linear.h"

namespace bellows::cuda {

class ProductChain;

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
/// `chain` is null unless a step is being recorded.
void project(const Context& context, const StepView& step, const Linear& linear, ProductChain* chain,
             Operand input, ProductOut out);

/// Whether the op's two products can do its norm themselves. The number of rows plays no part.
bool splits_norm(const StepView& step, const HandOverOp& op);
void hand_over_with_split_norm(const Context& context, const StepView& step, const HandOverOp& op,
                               ProductChain* chain);

}  // namespace bellows::cuda
