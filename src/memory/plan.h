#pragma once

#include <array>
#include <optional>

#include "memory/cache_layout.h"
#include "memory/draft_specs.h"
#include "memory/expert_placement.h"
#include "memory/gap.h"
#include "memory/weight_specs.h"

namespace bellows {

/// A recorded reply step is padded to one of these sizes.
inline constexpr std::array kReplyBuckets{1, 2, 4, 8, 16, 32, 48, 64, 96, kMaxReplyRows};

/// Weights come before caches: they leave the device to make room for this context at the most.
inline constexpr int kStreamedContext = 32768;

struct PlanOptions {
  int context = 0;       // 0: the longest that fits, up to the model's own
  int most_context = 0;  // if above 0, that longest one stops here
  int sequences = 1;
  /// With a given context, the pool holds one sequence of that length and, memory permitting, the others at
  /// this length. Sequences share the pool, so any of them may be the long one.
  int side_context = 2048;
  /// A tiered pool is full long before its context is. It then keeps frames for a second sequence of this
  /// length, if that costs no context and streams no more weights.
  int second_context = 0;
  int prompt_rows = 256;
  int least_prompt_rows = 0;  // what they may shrink to before the context does; 0 keeps them
  int reply_rows_per_sequence = 1;
  HeadFormat head = HeadFormat::Int8;
  CacheFormat cache = CacheFormat::Native;
  DraftBits draft_bits;                // a drafter's 4 become 3 before prompt steps shrink
  std::optional<int> far_cache_slots;  // for each sparse layer, if there are tiers; unset: as many as fit
  bool stream_weights = false;         // if they leave no room for kStreamedContext
  int saved_points = 0;                // that tiers and streamed weights must leave room for on the host
  int kv_budget = 0;                   // if above 0, full attention reads at most this many positions
  ExpertSource expert_source = ExpertSource::Auto;
  std::optional<size_t> expert_cache_bytes;  // what routed experts get of the device; unset: what is left

  int ranks = 1;  // that split the model. The budget and the plan's device are then each one's.

  size_t host_limit = 0;     // mapped files apart; with 0 there are no host frames, and so no tiers
  size_t process_bytes = 0;  // the part of that limit that the program takes whatever the plan
  size_t driver_bytes = 0;   // the same for the device's budget
};

/// Where every byte goes. The device's parts lie one after another in a single allocation.
struct MemoryPlan {
  HeadFormat head = HeadFormat::Int8;
  CacheFormat cache = CacheFormat::Native;
  DraftBits draft_bits;
  CacheLayout caches;
  int frames = 0;
  /// The most that may be pinned, for far-block means that spill, idle sequences and saved points together.
  int host_frames = 0;
  bool tiered = false;      // a whole context needs host frames
  int far_cache_slots = 0;  // for each sparse layer
  /// Whether far caches also lie in `prompt_only`, so that whatever else uses that empties them.
  bool far_cache_borrows = false;
  std::vector<Gap> prompt_only;  // within the activations
  Streaming streaming;
  ExpertPlacement experts;
  ExpertPlacement mtp_experts;
  int context_without_drafts = 0;  // if the draft models have shortened the context, and otherwise 0
  int suggested_kv_budget = 0;     // if one would give a longer context than the exact caches do

  size_t weight_bytes = 0;  // with the experts' part, and the places that streamed layers pass through
  size_t drafter_weight_bytes = 0;
  size_t mtp_weight_bytes = 0;
  size_t activation_bytes = 0;
  size_t prompt_input_bytes = 0;
  size_t reply_input_bytes = 0;
  size_t scratch_bytes = 0;
  size_t parts_bytes = 0;  // where the ranks' partial sums meet; without it a step makes no exchange
  size_t table_bytes = 0;
  size_t far_cache_bytes = 0;
  size_t driver_bytes = 0;
  size_t process_bytes = 0;
  size_t draft_table_bytes = 0;   // pinned
  size_t tower_weight_bytes = 0;  // pinned

  [[nodiscard]] const StepLimits& limits() const { return caches.limits; }
  [[nodiscard]] size_t draft_weight_bytes() const { return drafter_weight_bytes + mtp_weight_bytes; }
  [[nodiscard]] size_t input_bytes() const { return std::max(prompt_input_bytes, reply_input_bytes); }
  [[nodiscard]] size_t pool_bytes() const { return static_cast<size_t>(frames) * caches.frame_bytes; }
  [[nodiscard]] size_t working_bytes() const {
    return activation_bytes + input_bytes() + scratch_bytes + parts_bytes + table_bytes;
  }
  /// The allocation.
  [[nodiscard]] size_t device_bytes() const {
    return weight_bytes + draft_weight_bytes() + working_bytes() + far_cache_bytes + pool_bytes();
  }
  /// The whole process, as the device's driver counts it.
  [[nodiscard]] size_t budgeted_bytes() const { return device_bytes() + driver_bytes; }

  /// On the host: two prompt steps' inputs and a reply step's.
  [[nodiscard]] size_t pinned_bytes() const { return 2 * prompt_input_bytes + reply_input_bytes; }
  [[nodiscard]] size_t host_pool_bytes() const {
    return static_cast<size_t>(host_frames) * caches.host_frame_bytes();
  }
  /// The most that the process will hold, mapped files apart.
  [[nodiscard]] size_t host_bytes() const {
    return process_bytes + pinned_bytes() + streaming.host_bytes + experts.host_bytes() + draft_table_bytes +
           tower_weight_bytes + host_pool_bytes();
  }
};

/// Gives each sparse layer at least this many slots.
void set_far_cache(MemoryPlan& plan, int slots, bool borrows = false);

/// Room for every rank's part of the largest step's sum.
size_t parts_bytes(const Model& model, const CacheLayout& caches);

/// What the draft models and the vision tower pin on the host, whatever the plan.
size_t pinned_weight_bytes(const Model& model, const Footprint& footprint);

/// Experts that do not all fit get what the context leaves. Short of memory, it moves far-block means to the
/// host, then rounds a drafter to 3 bits, then shortens prompt steps, then the context, and last of all
/// streams weights. Touches no device and reads no weight. Throws Error, naming the longest context that
/// would fit, if the plan needs more than `budget` bytes of the device or more than the host's limit.
MemoryPlan plan_memory(const Model& model, const PlanOptions& options, const Footprint& footprint,
                       size_t budget);
/// The same, but with nothing in place of that error.
std::optional<MemoryPlan> try_plan_memory(const Model& model, const PlanOptions& options,
                                          const Footprint& footprint, size_t budget);

}  // namespace bellows
