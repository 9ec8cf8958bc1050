#pragma once

#include "arch/model.h"
#include "checkpoint/checkpoint.h"

namespace bellows {

/// Describes a Volundr, Qwen3.5, Qwen3 or Llama checkpoint. Checks the configuration and every tensor's
/// presence, type and shape, and throws Error at the first fault. Reads the small parameters, but no matrix.
Model read_model(const Checkpoint& checkpoint);

}  // namespace bellows
