#pragma once

// The three ways to multiply by a loaded Linear.

#include <vector>

#include "backend/cuda/linear/linear.h"
#include "backend/cuda/linear/work_plan.h"

namespace bellows::cuda {

struct DeviceLinear final : Linear {
  int input_width = 0;
  bool gated = false;
  bool with_blocks = false;   // whether any matrix has a block format, which takes kernels of its own
  std::vector<Panel> panels;  // if gated, each of the gate's is followed by its partner
  int blocks = 0;             // of its WorkPlan
  int block_pieces = 0;
  int mean_share_bytes = 0;
  bool takes_norm = false;  // whether it can do its half of a SplitNorm

  // In device memory, which no product writes.
  std::span<const std::byte> memory;
  const Panel* device_panels = nullptr;
  const Piece* pieces = nullptr;
  /// Where in `memory` each block's first record is, and then where the last ends, in units of 16 bytes.
  std::vector<uint32_t> block_starts;
};

/// A norm between a plain product and a gated one, done as their results are added up. The first leaves the
/// second's input unscaled, and the second scales its sums instead.
struct SplitNorm {
  static constexpr int kColumns = kPanelRows / 2;  // whose squares are summed together
  static constexpr int kMostParts = 64;

  float* squares = nullptr;  // [rows, kMostParts]; null if there is no norm
  NormOp op;
};

/// Reply rows, on every card: bound by reading the weights, which stay exact.
void multiply_reply(const Context& context, const DeviceLinear& linear, ProductChain* chain, int rows,
                    Operand input, ProductOut out, const SplitNorm& norm = {});

/// Prompt rows on capability 9.0: weights are rounded to bf16 in registers, on their way to wgmma.
void multiply_prompt_fused(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                           ProductOut out);

/// Prompt rows on other cards: weights are rounded to bf16 in scratch memory, for a CUTLASS product.
void multiply_prompt_expanded(const Context& context, const DeviceLinear& linear, int rows, Operand input,
                              ProductOut out);

}  // namespace bellows::cuda
