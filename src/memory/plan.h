#pragma once

#include <array>
#include <string>

#include "memory/cache_layout.h"
#include "memory/weight_specs.h"

namespace bellows {

/// A recorded reply step is padded to one of these sizes.
inline constexpr std::array kReplyBuckets{1, 2, 4, 8, 16, 32, 48, 64, 96, kMaxReplyRows};

struct PlanOptions {
  int context = 0;  // 0: the longest that fits, up to the model's own
  int sequences = 1;
  /// With a given context, the pool holds one sequence of that length and, memory permitting, the others at
  /// this length. Sequences share the pool, so any of them may be the long one.
  int side_context = 2048;
  int prompt_rows = 256;
  int reply_rows_per_sequence = 1;
  HeadFormat head = HeadFormat::Int8;
};

/// Where every byte goes. The parts lie one after another in a single device allocation.
struct MemoryPlan {
  HeadFormat head = HeadFormat::Int8;
  CacheLayout caches;
  int frames = 0;

  size_t weight_bytes = 0;
  size_t activation_bytes = 0;
  size_t prompt_input_bytes = 0;
  size_t reply_input_bytes = 0;
  size_t scratch_bytes = 0;
  size_t table_bytes = 0;

  [[nodiscard]] const StepLimits& limits() const { return caches.limits; }
  [[nodiscard]] size_t input_bytes() const { return std::max(prompt_input_bytes, reply_input_bytes); }
  [[nodiscard]] size_t pool_bytes() const { return static_cast<size_t>(frames) * caches.frame_bytes; }
  [[nodiscard]] size_t working_bytes() const {
    return activation_bytes + input_bytes() + scratch_bytes + table_bytes;
  }
  [[nodiscard]] size_t device_bytes() const { return weight_bytes + working_bytes() + pool_bytes(); }
  /// On the host: two prompt steps' inputs and a reply step's.
  [[nodiscard]] size_t pinned_bytes() const { return 2 * prompt_input_bytes + reply_input_bytes; }

  /// One line for the log.
  [[nodiscard]] std::string summary() const;
};

/// Touches no device and reads no weight. Throws Error, naming the longest context that would fit, if the
/// plan needs more than `available_bytes`.
MemoryPlan plan_memory(const Model& model, const PlanOptions& options, const Backend& backend,
                       size_t available_bytes);

}  // namespace bellows
