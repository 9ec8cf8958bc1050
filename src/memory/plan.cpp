#include "memory/plan.h"

#include <fmt/format.h>

#include <limits>

#include "base/units.h"
#include "memory/far_caches.h"
#include "memory/step_buffers.h"

namespace bellows {
namespace {

constexpr int kLongestContext = 1 << 22;  // keeps every page-table entry's number within 32 bits
constexpr int kShortestUsefulContext = 512;
constexpr int kModestContext = 2048;
constexpr int kLeastFarCacheSlots = 1024;
constexpr int kMostFarCacheSlots = 8192;
constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

/// The last number up to `most` that passes a test which no number passes after one has failed. `least` is
/// taken to pass.
int last_passing(int least, int most, const auto& passes) {
  while (least < most) {
    const int middle = most - (most - least) / 2;
    if (passes(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

/// The most block means that a layer of one sequence has.
int most_blocks(const CacheLayout& caches) {
  int blocks = 0;
  for (const StreamRule& rule : caches.streams) {
    if (rule.spills()) blocks = std::max(blocks, caches.limits.context / rule.extent);
  }
  return blocks;
}

size_t far_cache_bytes(const CacheLayout& caches, int slots) {
  Arena counter;
  [[maybe_unused]] const FarCaches far_caches(caches, slots, counter);
  return counter.used();
}

void set_far_cache(MemoryPlan& plan, int slots) {
  plan.far_cache_slots = round_up(slots, FarCache::kWays);
  plan.far_cache_bytes = far_cache_bytes(plan.caches, plan.far_cache_slots);
}

/// Finds the least plan for one sequence of a given length.
class Planner {
 public:
  Planner(const Model& model, const PlanOptions& options, const Footprint& footprint)
      : model_(model),
        options_(options),
        footprint_(footprint),
        specs_(all_specs(model, options.head)),
        layer_bytes_(layer_matrix_bytes(model, footprint)),
        weight_bytes_(weight_bytes(model, options.head, footprint)) {}

  /// Tries the ways to hold a context, fastest first.
  [[nodiscard]] std::optional<MemoryPlan> fit(int context, size_t budget, size_t host_limit) const {
    std::vector<MemoryPlan> chunkings{resident(context, options_.prompt_rows)};
    const int least_rows = options_.least_prompt_rows;
    for (int rows = options_.prompt_rows / 2; least_rows > 0 && rows >= least_rows; rows /= 2) {
      chunkings.push_back(resident(context, rows));
    }

    const bool may_stream = options_.stream_weights && context <= kStreamedContext;
    for (int streamed = 0; streamed <= (may_stream ? std::ssize(layer_bytes_) : 0); ++streamed) {
      for (MemoryPlan plan : chunkings) {
        stream(plan, streamed);
        if (!take_host(plan, host_limit)) continue;
        const auto fits = [&] { return plan.budgeted_bytes() <= budget && (streamed == 0 || modest(plan)); };
        if (fits() || (tier(plan) && fits())) return plan;
      }
    }
    return std::nullopt;
  }

  /// With every weight and cache on the device.
  [[nodiscard]] MemoryPlan resident(int context, int prompt_rows) const {
    const StepLimits limits = limits_for(context, prompt_rows);
    MemoryPlan plan{.head = options_.head,
                    .cache = options_.cache,
                    .caches = {model_, limits, footprint_.cache_element_bytes(), options_.cache},
                    .weight_bytes = weight_bytes_,
                    .driver_bytes = options_.driver_bytes,
                    .process_bytes = options_.process_bytes};
    plan.frames = plan.caches.peak_frames(context);

    Arena counter;
    [[maybe_unused]] const Activations activations(model_, limits, footprint_.operand_element_bytes(),
                                                   counter);
    plan.activation_bytes = counter.used();

    const size_t logit_edits = static_cast<size_t>(limits.sequences) * model_.vocabulary;
    plan.prompt_input_bytes = input_bytes(plan.caches, limits.prompt_rows, 0);
    plan.reply_input_bytes = input_bytes(plan.caches, limits.reply_rows, logit_edits);
    plan.scratch_bytes = Arena::padded(scratch_bytes(limits));
    plan.table_bytes = Arena::padded(sizeof(int32_t) * limits.sequences * plan.caches.table_entries);
    return plan;
  }

 private:
  void stream(MemoryPlan& plan, int layers) const {
    plan.streaming = spread_streaming(layer_bytes_, layers);
    plan.weight_bytes += Streaming::kPlaces * plan.streaming.place_bytes;
    plan.weight_bytes -= plan.streaming.host_bytes;
  }

  /// Whether its caches are so small that weights may make way for them.
  [[nodiscard]] bool modest(const MemoryPlan& plan) const {
    return plan.limits().context <= kModestContext || plan.pool_bytes() <= weight_bytes_ / 12;
  }

  /// Turns what the limit leaves into host frames. False if the plan needs more.
  bool take_host(MemoryPlan& plan, size_t limit) const {
    if (limit == 0) return plan.streaming.layers.empty();
    if (plan.host_bytes() > limit) return false;
    // Enough for any machine, and few enough to count in an int.
    constexpr size_t kMostFrames = 1 << 22;
    plan.host_frames =
        static_cast<int>(std::min(kMostFrames, (limit - plan.host_bytes()) / plan.caches.frame_bytes));
    return plan.streaming.layers.empty() || spare_host_frames(plan) >= 0;
  }

  [[nodiscard]] int spare_host_frames(const MemoryPlan& plan) const {
    return plan.host_frames - options_.saved_points * plan.caches.point_frames(plan.limits().context);
  }

  /// Takes off the device all the far-block means that the host has room for. False if there are none.
  bool tier(MemoryPlan& plan) const {
    const CacheLayout& caches = plan.caches;
    const int context = caches.limits.context;
    const int least = caches.least_frames(context) + caches.staging_frames(context);
    const int spare = spare_host_frames(plan);
    const int saved = last_passing(0, plan.frames - least, [&](int fewer) {
      return caches.spilled_frames(context, plan.frames - fewer) <= spare;
    });
    if (saved == 0) return false;
    plan.tiered = true;
    plan.frames -= saved;
    set_far_cache(plan,
                  options_.far_cache_slots.value_or(std::min(kLeastFarCacheSlots, most_blocks(caches) / 16)));
    return true;
  }

  [[nodiscard]] StepLimits limits_for(int context, int prompt_rows) const {
    const int reply_rows = std::min(options_.sequences * options_.reply_rows_per_sequence, kMaxReplyRows);
    return {.prompt_rows = round_up(std::min(prompt_rows, context), kPromptAlignment),
            .reply_rows = *std::ranges::lower_bound(kReplyBuckets, reply_rows),
            .reply_rows_per_sequence = options_.reply_rows_per_sequence,
            .sequences = options_.sequences,
            .context = context};
  }

  [[nodiscard]] size_t input_bytes(const CacheLayout& caches, int rows, size_t logit_edits) const {
    Arena counter;
    const StepInputs inputs(model_, rows, options_.sequences, counter);
    counter.take<LogitEdit>(logit_edits);
    counter.take<PageTableEdit>(caches.peak_edits());
    return counter.used();
  }

  [[nodiscard]] size_t scratch_bytes(const StepLimits& limits) const {
    size_t bytes = std::max(footprint_.scratch_bytes(model_.residual, limits),
                            footprint_.sampling_scratch_bytes(model_.vocabulary, limits));
    for (const LinearSpec& spec : specs_) bytes = std::max(bytes, footprint_.scratch_bytes(spec, limits));
    const auto of_mixer = [&](const auto& mixer) { return footprint_.scratch_bytes(mixer.shape, limits); };
    for (const Layer& layer : model_.layers) bytes = std::max(bytes, std::visit(of_mixer, layer.mixer));
    return bytes;
  }

  const Model& model_;
  const PlanOptions& options_;
  const Footprint& footprint_;
  std::vector<LinearSpec> specs_;
  std::vector<size_t> layer_bytes_;
  size_t weight_bytes_;
};

void check(const PlanOptions& options, int longest) {
  require(options.context >= 0 && options.context <= longest,
          "a context of {} tokens is more than this model takes: pass --ctx {} or less", options.context,
          longest);
  require(options.sequences >= 1 && options.sequences <= kMaxReplyRows,
          "cannot run {} sequences at once: the range is 1 to {}", options.sequences, kMaxReplyRows);
  require(options.reply_rows_per_sequence >= 1 && options.reply_rows_per_sequence <= kMaxReplyRowsPerSequence,
          "cannot run {} reply rows of a sequence at once: the range is 1 to {}",
          options.reply_rows_per_sequence, kMaxReplyRowsPerSequence);
  require(options.prompt_rows >= 1, "a prompt step needs at least one row");
}

std::string shortage(const Planner& planner, const PlanOptions& options, int context, size_t budget) {
  if (planner.fit(context, budget, kUnlimited)) {
    return fmt::format("needs more than {} of host memory beside a budget of {} (raise --host-gib)",
                       format_bytes(options.host_limit), format_bytes(budget));
  }
  return fmt::format("and {} of weights do not fit a budget of {}",
                     format_bytes(planner.resident(context, options.prompt_rows).weight_bytes),
                     format_bytes(budget));
}

/// What the least plan leaves of the budget goes to the far cache, and then to the pool.
void spend_rest(MemoryPlan& plan, const PlanOptions& options, size_t budget) {
  const CacheLayout& caches = plan.caches;
  if (plan.tiered && !options.far_cache_slots) {
    const size_t room = budget - plan.budgeted_bytes() + plan.far_cache_bytes;
    const int sets =
        last_passing(plan.far_cache_slots / FarCache::kWays,
                     std::min(kMostFarCacheSlots, most_blocks(caches)) / FarCache::kWays,
                     [&](int count) { return far_cache_bytes(caches, count * FarCache::kWays) <= room; });
    set_far_cache(plan, sets * FarCache::kWays);
  }

  const int context = caches.limits.context;
  const int side_context = options.context > 0 ? std::min(options.side_context, context) : context;
  const size_t wanted = caches.peak_frames(context) +
                        static_cast<size_t>(options.sequences - 1) * caches.peak_frames(side_context);
  const size_t spare = (budget - plan.budgeted_bytes()) / caches.frame_bytes;
  plan.frames = static_cast<int>(std::min(wanted, plan.frames + spare));
}

}  // namespace

MemoryPlan plan_memory(const Model& model, const PlanOptions& options, const Footprint& footprint,
                       size_t budget) {
  const int most = std::min(model.max_context, kLongestContext);
  check(options, most);
  const Planner planner(model, options, footprint);
  const auto fit = [&](int context) { return planner.fit(context, budget, options.host_limit); };

  const int wanted = options.context > 0 ? options.context : most;
  std::optional<MemoryPlan> plan = fit(wanted);
  if (!plan) {
    const int longest = last_passing(0, wanted - 1, [&](int context) { return fit(context).has_value(); });
    const int needed = options.context > 0 ? options.context : std::min(most, kShortestUsefulContext);
    if (longest >= needed) plan = fit(longest);
    if (!plan) {
      fail("too little memory: a context of {} tokens {}; {}", needed,
           shortage(planner, options, needed, budget),
           longest > 1 ? fmt::format("the longest context that fits is --ctx {}", longest)
                       : "no context fits, so allow more memory or choose a smaller model");
    }
  }
  spend_rest(*plan, options, budget);
  return *std::move(plan);
}

}  // namespace bellows
