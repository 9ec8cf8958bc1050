#pragma once

#include "backend/backend.h"
#include "backend/cuda/context.h"

namespace bellows::cuda {

void edit_page_tables(const Context& context, int32_t* page_tables, const PageTableEdit* edits, int count);

/// Bytes per second.
double measure_read_bandwidth(const Context& context, std::span<const std::byte> device);

/// The capability that the current device's kernels were compiled for, or 0 if the build has none for it.
int compiled_capability();

}  // namespace bellows::cuda
