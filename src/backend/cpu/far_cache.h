#pragma once

#include <cstddef>
#include <vector>

#include "backend/ops/attention.h"

namespace bellows::cpu {

/// For each of the step's rows, where to read the blocks that it selected. Those that reply rows want from
/// host frames are first brought into the op's FarCache, as far as there is room.
///
/// A CPU gains nothing by the copies. They make a stale tag give wrong results here as it would on a GPU.
std::vector<std::vector<const std::byte*>> fetch_selected_blocks(const StepView& step, const AttentionOp& op);

}  // namespace bellows::cpu
