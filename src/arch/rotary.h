#pragma once

#include "arch/config.h"
#include "arch/model.h"

namespace bellows {

/// What a family assumes where config.json is silent.
struct RotaryDefaults {
  std::optional<double> theta;
  double fraction = 1;  // of a head's dimensions that turn
  bool interleaved_axes = false;
};

/// Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`.
Rotary read_rotary(const Config& text, int head_dim, const RotaryDefaults& defaults);

}  // namespace bellows
