#pragma once

#include "backend/cuda/context.h"
#include "backend/ops/residual.h"

namespace bellows::cuda {

/// Writes the layer's increment, mixer_out + feed_forward_out (which may be null), or else the embeddings,
/// into the streams. If there is a next layer, also leaves each slice's partial sums in `sums`.
void write_streams(const Context& context, int rows, const BoundaryOp& op, float* sums);

/// The same, and then makes the next layer's coefficients, its input and the normed input.
void cross_streams(const Context& context, int rows, const BoundaryOp& op, float* sums);

}  // namespace bellows::cuda
