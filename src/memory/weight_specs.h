#pragma once

// What a model keeps on the device, described without reading a weight.

#include <cstdint>
#include <optional>
#include <vector>

#include "arch/model.h"
#include "backend/backend.h"

namespace bellows {

enum class HeadFormat : uint8_t {
  Int8,    // halves the largest matrix that a decode step reads
  Stored,  // as in the checkpoint
};

struct LayerSpecs {
  LinearSpec mixer_in;
  LinearSpec mixer_out;
  LinearSpec gate_up;
  LinearSpec down;
  std::optional<LinearSpec> engram_value;
};

LayerSpecs layer_specs(const Layer& layer);
LinearSpec head_spec(const Model& model, HeadFormat format);

/// Those of every layer, and the head.
std::vector<LinearSpec> all_specs(const Model& model, HeadFormat head);

/// What the matrices and the small parameters take from an Arena.
size_t weight_bytes(const Model& model, HeadFormat head, const Backend& backend);

}  // namespace bellows
