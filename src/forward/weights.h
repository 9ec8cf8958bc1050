#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "base/progress.h"
#include "base/worker_pool.h"
#include "forward/weight_stream.h"
#include "memory/plan.h"

namespace bellows {

struct EngramWeights {
  const float* norm = nullptr;
  std::unique_ptr<Linear> value;
  const float* gate = nullptr;
  float gate_bias = 0;
};

struct LayerWeights {
  HyperWeights hyper;
  const float* mixer_norm = nullptr;
  std::unique_ptr<Linear> mixer_in;
  std::variant<DeltaWeights, AttentionWeights> mixer;
  std::unique_ptr<Linear> mixer_out;
  const float* feed_forward_norm = nullptr;
  std::unique_ptr<Linear> gate_up;
  std::unique_ptr<Linear> down;
  std::optional<EngramWeights> engram;
};

/// A model's weights on a device. The embedding and the Engram tables stay in the checkpoint.
struct Weights {
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  std::unique_ptr<Linear> head;
  WeightStream stream;
};

/// Loads them in parallel into `memory`, which has the plan's weight_bytes.
Weights load_weights(const Model& model, const MemoryPlan& plan, Backend& backend,
                     std::span<std::byte> memory, WorkerPool& workers, const Progress& progress);

}  // namespace bellows
