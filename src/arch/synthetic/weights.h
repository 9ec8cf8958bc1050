#pragma once

#include "arch/config.h"
#include "arch/synthetic/tensor_set.h"

namespace bellows::synthetic {

/// Scaled so that activations keep a healthy size through any number of layers.
void add_text_model(const Config& text, TensorSet& tensors);

void add_vision_tower(const Config& vision, TensorSet& tensors);

}  // namespace bellows::synthetic
