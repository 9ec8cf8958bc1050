#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "memory/weight_specs.h"

namespace bellows {

/// Keeps some layers' matrices in pinned host memory, and brings each to the device just before a pass needs
/// it. A Linear works only at the address where it was loaded, so a layer always returns to the same place.
class WeightStream {
 public:
  WeightStream() = default;
  /// `places` is device memory for Streaming::kPlaces places.
  WeightStream(const Streaming& streaming, std::span<std::byte> places, Backend& backend);

  /// Where the matrices of the `turn`th streamed layer are to be loaded.
  [[nodiscard]] std::span<std::byte> place(size_t turn) const;
  /// Copies the next streamed layer, which was loaded into the first `bytes` of its place, to the host.
  void keep_next(size_t bytes);

  /// A pass must call this before each layer's ops, from layer 0 to the last.
  void enter(size_t layer);

 private:
  void fetch(size_t turn);

  Backend* backend_ = nullptr;
  std::vector<int> layers_;
  std::span<std::byte> places_;
  Buffer host_;
  std::vector<Copy> fetches_;  // by turn
  size_t kept_bytes_ = 0;
};

}  // namespace bellows
