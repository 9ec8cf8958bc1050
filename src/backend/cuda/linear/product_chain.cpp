#include "backend/cuda/linear/product_chain.h"

#include <algorithm>

#include "backend/cuda/linear/placement.h"
#include "backend/cuda/linear/products.h"

namespace bellows::cuda {
namespace {

// Sizes are for each block. All were tuned on an H100.
constexpr int kReach = 128 * 1024;
constexpr int kIdleStep = 5 * 1024;
/// About what a ring holds of any format.
constexpr int kRingWeightBytes = 88 * 1024;
constexpr int kLineBytes = 128;
constexpr int kEarlyPauseNs = 750;

/// What the next thing to be captured will follow, or null if that is not one node.
cudaGraphNode_t last_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
        "recording a step");
  return count == 1 ? nodes[0] : nullptr;
}

/// How far into the next product an average block's requests will get. This follows Scout.
int lead_of_successor(const DeviceLinear& linear, const LookAhead& ahead) {
  const int record = linear.panels.front().record_bytes();
  const int stages = ceil_div(kRingWeightBytes, record);
  const int share = linear.mean_share_bytes;
  int loaded = std::min(share, stages * record);
  int cursor = std::max(std::min(ahead.lead, share), loaded + (ahead.idle_step > 0 ? ahead.reach : 0));
  const auto advance = [&](int bytes) {
    cursor = std::max(cursor, std::min(cursor + bytes, loaded + ahead.reach));
  };
  while (loaded < share) {
    loaded = std::min(share, loaded + record);
    if (cursor > loaded) advance(ahead.step);
  }
  cursor = std::max(cursor, share);
  advance(stages * ahead.last_step);
  return ahead.skipped + cursor - share;
}

}  // namespace

/// Only the smaller ring fits twice on a multiprocessor, where two blocks of one product would halve its
/// speed. That cannot happen while every multiprocessor has a block of the product before.
void ProductChain::append(const Context& context, const DeviceLinear& linear, int groups) {
  Link link{.linear = &linear};
  if (!links_.empty() && last_node(context.stream) == last_product_) {
    const Link& before = links_.back();
    link.direct = true;
    // An early start makes a step of block formats slower.
    link.early = context.device.capability == 90 && groups == 1 && !linear.with_blocks &&
                 before.linear->blocks == context.device.multiprocessors;
    link.smaller_ring = link.early && !before.smaller_ring;
  }
  links_.push_back(link);
}

ProductChain::Hints ProductChain::enter(const Context& context, const DeviceLinear& linear, int groups) {
  if (position_ == links_.size()) append(context, linear, groups);
  const Link& link = links_[position_];
  Hints hints;
  if (link.early) {
    // If the product before has yet to get its inputs, the loads that they wait for come first.
    hints.start = {.smaller_ring = link.smaller_ring,
                   .first_paused_stage = links_[position_ - 1].direct ? hints.start.first_paused_stage : 0,
                   .pause_ns = kEarlyPauseNs};
  }

  // A recording is likely to follow itself.
  const Link& next = links_[++position_ % links_.size()];
  const DeviceLinear& successor = *next.linear;
  const int record = linear.panels.front().record_bytes();
  // Weights come more slowly through the cache's prefetch than straight into the ring, so most go straight.
  const int step = round_up(record * 2 / 5, kLineBytes);
  hints.ahead = {.lead = lead_,
                 .reach = std::min(kReach, round_up(context.device.l2_bytes / 3 / linear.blocks, kLineBytes)),
                 .idle_step = link.direct ? 0 : kIdleStep,
                 .step = step,
                 .last_step = link.direct && !next.direct ? record : step,
                 .blocks = successor.blocks,
                 .block_pieces = successor.block_pieces,
                 .skipped = next.early ? kRingWeightBytes : 0,
                 .memory = successor.memory.data(),
                 .pieces = successor.pieces};
  std::ranges::copy(successor.block_starts, hints.ahead.starts);
  lead_ = lead_of_successor(linear, hints.ahead);
  return hints;
}

void ProductChain::leave(const Context& context) { last_product_ = last_node(context.stream); }

void ProductChain::rewind() {
  position_ = 0;
  lead_ = 0;
}

}  // namespace bellows::cuda
