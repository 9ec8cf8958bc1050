#pragma once

// The three ways to multiply by a loaded Linear.

#include <vector>

#include "backend/cuda/linear/linear.h"
#include "backend/cuda/linear/work_plan.h"

namespace bellows::cuda {

struct DeviceLinear final : Linear {
  int input_width = 0;
  int output_width = 0;
  bool gated = false;
  std::vector<Panel> panels;  // if gated, each of the gate's is followed by its partner
  int blocks = 0;
  int piece_count = 0;

  // In device memory.
  const Panel* device_panels = nullptr;
  const Piece* pieces = nullptr;
  const int32_t* first_pieces = nullptr;
  int32_t* arrivals = nullptr;  // [pieces, strips]: ended siblings, by first sibling; zero between products
};

/// Reply rows, on every card: bound by reading the weights, which stay exact.
size_t reply_scratch_bytes(size_t panels, int rows);
void multiply_reply(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                    ProductOut out);

/// Prompt rows on capability 9.0: weights are rounded to bf16 in registers, on their way to wgmma.
void multiply_prompt_fused(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                           ProductOut out);

/// Prompt rows on other cards: weights are rounded to bf16 in scratch memory, for a CUTLASS product.
size_t expanded_scratch_bytes(int output_width, int input_width);
void multiply_prompt_expanded(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                              ProductOut out);

}  // namespace bellows::cuda
