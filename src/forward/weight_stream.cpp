#include "forward/weight_stream.h"

#include <algorithm>

namespace bellows {

WeightStream::WeightStream(const Streaming& streaming, std::span<std::byte> places, Backend& backend)
    : backend_(&backend), layers_(streaming.layers), places_(places) {
  if (!layers_.empty()) host_ = backend.allocate_pinned(streaming.host_bytes);
}

std::span<std::byte> WeightStream::place(size_t turn) const {
  const size_t bytes = places_.size() / Streaming::kPlaces;
  return places_.subspan(turn % Streaming::kPlaces * bytes, bytes);
}

void WeightStream::keep_next(size_t bytes) {
  std::byte* device = place(fetches_.size()).data();
  const std::span host(host_.get() + kept_bytes_, bytes);
  backend_->download(host, device);
  backend_->synchronize();
  fetches_.push_back({.to = device, .from = host.data(), .bytes = bytes});
  kept_bytes_ += bytes;
}

void WeightStream::enter(size_t layer) {
  if (layer == 0) fetch(0);
  const auto found = std::ranges::find(layers_, static_cast<int>(layer));
  if (found == layers_.end()) return;
  backend_->await_aside();
  // The other place is free: its last reader was queued before this.
  fetch(found - layers_.begin() + 1);
}

void WeightStream::fetch(size_t turn) {
  if (turn < fetches_.size()) backend_->copy_aside({&fetches_[turn], 1});
}

}  // namespace bellows
