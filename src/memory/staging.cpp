#include "memory/staging.h"

#include "memory/page_table.h"

namespace bellows {

Staging::Staging(CachePool& pool)
    : pool_(pool), used_(pool.layout().layers.size()), copies_(used_.size(), FrameCopies(pool)) {}

Staging::~Staging() {
  for (const int32_t frame : frames_) pool_.frames_.give_back(frame);
}

void Staging::borrow(std::span<PageTable* const> tables) {
  const auto most_spilled = [&] {
    std::vector<int> by_layer(used_.size());
    for (const PageTable* table : tables) table->count_spilled(by_layer);
    return std::ranges::max(by_layer);
  };
  // Making room may spill more pages, which then need room too.
  int wanted = most_spilled();
  for (bool found = true; found && wanted > pool_.frames().available(); wanted = most_spilled()) {
    found = pool_.make_room(wanted);
  }
  frames_.resize(std::min(wanted, pool_.frames().available()));
  for (int32_t& frame : frames_) frame = pool_.frames_.take();
}

int32_t Staging::entry_for(int layer, int32_t host) {
  if (used_[layer] == frames_.size()) return ~host;
  const int32_t frame = frames_[used_[layer]++];
  copies_[layer].to_device(frame, host);
  return frame;
}

}  // namespace bellows
