#pragma once

#include "backend/cuda/linear/product_chain.h"
#include "backend/cuda/linear/ring.cuh"

namespace bellows::cuda {

/// A warp that follows a LookAhead. It sees its block's weights and then the successor's as one line, along
/// which it moves a cursor at the pace of the ring. It arrives at each stage, so that the ring cannot lap it.
class Scout {
 public:
  static constexpr int kArrivals = kWarp;

  __device__ __forceinline__ Scout(const LookAhead& ahead, const Piece* first, const Piece* end, int lane)
      : ahead_(ahead), first_(first), end_(end), lane_(lane), own_(first->panel.record(first->first_record)) {
#pragma unroll 1
    for (const Piece* piece = first; piece != end; ++piece) {
      own_bytes_ += piece->records * piece->panel.record_bytes();
    }
    cursor_ = min(ahead.lead, own_bytes_);
    if (static_cast<int>(blockIdx.x) >= ahead.blocks) return;
    const uint32_t* starts = ahead.starts + blockIdx.x;
    next_ = ahead.memory + size_t{starts[0]} * 16 + ahead.skipped;
    // A view's share may span gigabytes that it leaves out.
    const auto share = static_cast<int>(min(starts[1] - starts[0], (ahead.skipped + ahead.reach) / 16U));
    next_bytes_ = max(0, share * 16 - ahead.skipped);
    if (lane < ahead.block_pieces) prefetch_to_l2(ahead.pieces + blockIdx.x * ahead.block_pieces + lane);
  }

  __device__ __forceinline__ void follow(Ring ring) {
    const Ring first_stage = ring;
    const int stages = ring.stages();
    int turns = 0;
#pragma unroll 1
    for (const Piece* piece = first_; piece != end_; ++piece) {
      const int bytes = piece->panel.record_bytes();
#pragma unroll 1
      for (int left = piece->records; left > 0; --left, ++turns) {
        if (turns == stages) use_the_wait(first_stage);
        ring.wait_until_drained();
        ring.filled().arrive();
        ring.advance();
        loaded_ += bytes;
        // Once the ring has caught up, memory is the limit and has nothing to spare.
        if (turns >= stages && cursor_ > loaded_) move(ahead_.step);
      }
    }
    if (turns <= stages) use_the_wait(first_stage);

    cursor_ = max(cursor_, loaded_);
#pragma unroll 1
    for (int left = next_bytes_ > 0 ? stages : 0; left > 0; --left) {
      ring.wait_until_drained();
      ring.advance();
      move(ahead_.last_step);
    }
  }

 private:
  __device__ __forceinline__ void use_the_wait(const Ring& first_stage) {
    cursor_ = max(cursor_, loaded_);
#pragma unroll 1
    while (!first_stage.has_data() && move(ahead_.idle_step)) __nanosleep(LookAhead::kIdleNs);
  }

  /// False if there was nothing within reach.
  __device__ __forceinline__ bool move(int most) {
    const bool own = cursor_ < own_bytes_;
    const int end = min(own_bytes_ + (own ? 0 : next_bytes_), loaded_ + ahead_.reach);
    const int bytes = min(most, end - cursor_);
    if (bytes <= 0) return false;
    stream_to_l2(own ? own_ + cursor_ : next_ + (cursor_ - own_bytes_), bytes, lane_);
    cursor_ += bytes;
    return true;
  }

  const LookAhead& ahead_;
  const Piece* first_;
  const Piece* end_;
  int lane_;
  const std::byte* own_;
  const std::byte* next_ = nullptr;
  int own_bytes_ = 0;
  int next_bytes_ = 0;
  int loaded_ = 0;  // what the ring has asked for
  int cursor_ = 0;
};

}  // namespace bellows::cuda
