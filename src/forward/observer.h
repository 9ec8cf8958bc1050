#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

namespace bellows {

/// A host copy of one layer's intermediate values, for every row of a step. By name:
///
///   input, mixer_out, mlp_out   float: the layer's input before its norm, and what the two parts add to it
///   selected                    int32_t: a row's chosen blocks, then arbitrary values if it has too few
struct Intermediate {
  int layer = 0;
  std::string_view name;
  int rows = 0;
  int width = 0;
  int stride = 0;
  const void* data = nullptr;

  template <typename T>
  [[nodiscard]] std::span<const T> row(int index) const {
    return {static_cast<const T*>(data) + static_cast<ptrdiff_t>(index) * stride, static_cast<size_t>(width)};
  }
};

/// Turns "the logits are wrong" into "this layer is wrong". Called for each layer that runs to its end.
using Observer = std::function<void(const Intermediate&)>;

}  // namespace bellows
