#pragma once

// A recorded step's products would each start with empty queues, and memory would idle between them. Two
// things keep it busy:
//
//   - Of two products with no kernel between them, the second starts while the first runs, and fills its
//     ring.
//   - Each block asks the L2 cache for weights beyond its ring: its own, and then its successor's.
//
// Both are hints, on which no result depends.

#include <cstdint>
#include <vector>

#include "backend/cuda/context.h"
#include "backend/cuda/linear/work_plan.h"

namespace bellows::cuda {

struct DeviceLinear;

/// How a product's blocks start. With a smaller ring, one fits beside a block of the products around it.
struct Start {
  bool smaller_ring = false;
  // Until inputs come, a pause before each stage from this one on keeps weights from holding up the loads
  // that the step is waiting for.
  int first_paused_stage = 3;
  int pause_ns = 350;
};

/// What each block brings into the L2 cache. Sizes are in bytes for one block.
struct LookAhead {
  static constexpr int kIdleNs = 320;

  int lead = 0;       // of its own share, what the predecessor has seen to
  int reach = 0;      // the most beyond the ring
  int idle_step = 0;  // every kIdleNs, until its inputs come
  int step = 0;       // for each stage that is drained,
  int last_step = 0;  // and for those of the last lap

  // The next product.
  int blocks = 0;
  int block_pieces = 0;
  int skipped = 0;  // what its ring will have by then
  const std::byte* memory = nullptr;
  const Piece* pieces = nullptr;
  uint32_t starts[WorkPlan::kMaxBlocks + 1] = {};  // DeviceLinear::block_starts
};

/// The products for reply rows in a step that is captured twice: once to learn their order, and then with
/// hints.
class ProductChain {
 public:
  struct Hints {
    Start start;
    LookAhead ahead;
  };

  /// These two go around the launch of a product for `groups` groups of rows.
  Hints enter(const Context& context, const DeviceLinear& linear, int groups);
  void leave(const Context& context);

  /// After the first capture.
  void rewind();

 private:
  struct Link {
    const DeviceLinear* linear = nullptr;
    bool direct = false;  // whether nothing comes between it and the product before
    bool early = false;   // whether it starts beside that one
    bool smaller_ring = false;
  };

  void append(const Context& context, const DeviceLinear& linear, int groups);

  std::vector<Link> links_;
  size_t position_ = 0;
  cudaGraphNode_t last_product_ = nullptr;
  int lead_ = 0;
};

}  // namespace bellows::cuda
