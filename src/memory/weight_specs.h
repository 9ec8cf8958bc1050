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

/// What the matrices and the small parameters take from an Arena, if all stay on the device.
size_t weight_bytes(const Model& model, HeadFormat head, const Footprint& footprint);

/// Feed-forward matrices that live in pinned host memory, and pass through the device at each step.
struct Streaming {
  std::vector<int> layers;   // rising
  size_t host_bytes = 0;     // of those layers' matrices
  size_t staging_bytes = 0;  // on the device
};

/// Of `layers` layers, spread evenly so that each copy has other layers' work to hide behind.
Streaming spread_streaming(const Model& model, int layers, const Footprint& footprint);

}  // namespace bellows
