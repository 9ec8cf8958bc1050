#pragma once

#include "memory/plan.h"

namespace bellows {

/// The bytes that a decode step cannot avoid moving, for `sequences` sequences at `position`: every weight,
/// the cache rows that the model reads, and the recurrent state both ways. Over the device's bandwidth, that
/// is the floor of the step's time.
size_t decode_traffic(const Model& model, const MemoryPlan& plan, int position, int sequences);

}  // namespace bellows
