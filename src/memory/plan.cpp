#include "memory/plan.h"

#include <fmt/format.h>

#include "base/units.h"
#include "memory/step_buffers.h"

namespace bellows {
namespace {

constexpr int kLongestContext = 1 << 22;  // keeps every page-table entry's number within 32 bits
constexpr int kShortestUsefulContext = 512;

/// Sizes a plan for any context, with a pool that holds one sequence of that length.
class Planner {
 public:
  Planner(const Model& model, const PlanOptions& options, const Footprint& backend)
      : model_(model),
        options_(options),
        backend_(backend),
        specs_(all_specs(model, options.head)),
        weight_bytes_(weight_bytes(model, options.head, backend)) {}

  [[nodiscard]] MemoryPlan plan(int context) const {
    const StepLimits limits = limits_for(context);
    MemoryPlan plan{.head = options_.head, .caches = {model_, limits, backend_.cache_element_bytes()}};
    plan.frames = plan.caches.peak_frames(context);
    plan.weight_bytes = weight_bytes_;

    Arena counter;
    [[maybe_unused]] const Activations activations(model_, limits, backend_.operand_element_bytes(), counter);
    plan.activation_bytes = counter.used();

    const size_t logit_edits = static_cast<size_t>(limits.sequences) * model_.vocabulary;
    plan.prompt_input_bytes = input_bytes(plan.caches, limits.prompt_rows, 0);
    plan.reply_input_bytes = input_bytes(plan.caches, limits.reply_rows, logit_edits);
    plan.scratch_bytes = Arena::padded(scratch_bytes(limits));
    plan.table_bytes = Arena::padded(sizeof(int32_t) * limits.sequences * plan.caches.table_entries);
    return plan;
  }

  /// 0 if there is none.
  [[nodiscard]] int longest_context(int at_most, size_t available_bytes) const {
    int fits = 0;
    for (int too_long = at_most + 1; too_long - fits > 1;) {
      const int middle = fits + (too_long - fits) / 2;
      (plan(middle).device_bytes() <= available_bytes ? fits : too_long) = middle;
    }
    return fits;
  }

 private:
  [[nodiscard]] StepLimits limits_for(int context) const {
    const int reply_rows = std::min(options_.sequences * options_.reply_rows_per_sequence, kMaxReplyRows);
    return {.prompt_rows = round_up(std::min(options_.prompt_rows, context), kPromptAlignment),
            .reply_rows = *std::ranges::lower_bound(kReplyBuckets, reply_rows),
            .reply_rows_per_sequence = options_.reply_rows_per_sequence,
            .sequences = options_.sequences,
            .context = context};
  }

  [[nodiscard]] size_t input_bytes(const CacheLayout& caches, int rows, size_t logit_edits) const {
    Arena counter;
    const StepInputs inputs(model_, rows, options_.sequences, counter);
    counter.take<LogitEdit>(logit_edits);
    counter.take<PageTableEdit>(caches.peak_new_frames());
    return counter.used();
  }

  [[nodiscard]] size_t scratch_bytes(const StepLimits& limits) const {
    size_t bytes = std::max(backend_.scratch_bytes(model_.residual, limits),
                            backend_.sampling_scratch_bytes(model_.vocabulary, limits));
    for (const LinearSpec& spec : specs_) bytes = std::max(bytes, backend_.scratch_bytes(spec, limits));
    const auto of_mixer = [&](const auto& mixer) { return backend_.scratch_bytes(mixer.shape, limits); };
    for (const Layer& layer : model_.layers) bytes = std::max(bytes, std::visit(of_mixer, layer.mixer));
    return bytes;
  }

  const Model& model_;
  const PlanOptions& options_;
  const Footprint& backend_;
  std::vector<LinearSpec> specs_;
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

[[noreturn]] void refuse(const MemoryPlan& plan, size_t available_bytes, int longest_fit) {
  const std::string remedy =
      longest_fit > 0 ? fmt::format("the longest context that fits is --ctx {}", longest_fit)
                      : fmt::format(
                            "no context fits beside {} of weights, so free some memory or choose a "
                            "smaller model",
                            format_bytes(plan.weight_bytes));
  fail("too little memory: a context of {} tokens needs {} and {} is available; {}", plan.limits().context,
       format_bytes(plan.device_bytes()), format_bytes(available_bytes), remedy);
}

}  // namespace

std::string MemoryPlan::summary() const {
  return fmt::format("weights {}, caches {}, working space {}, in all {}; context {} tokens, {} at a time",
                     format_bytes(weight_bytes), format_bytes(pool_bytes()), format_bytes(working_bytes()),
                     format_bytes(device_bytes()), limits().context,
                     limits().sequences == 1 ? "1 request" : fmt::format("{} requests", limits().sequences));
}

MemoryPlan plan_memory(const Model& model, const PlanOptions& options, const Footprint& backend,
                       size_t available_bytes) {
  const int longest = std::min(model.max_context, kLongestContext);
  check(options, longest);
  const Planner planner(model, options, backend);

  const int context = options.context > 0 ? options.context
                                          : std::max(planner.longest_context(longest, available_bytes),
                                                     std::min(longest, kShortestUsefulContext));
  MemoryPlan plan = planner.plan(context);
  if (plan.device_bytes() > available_bytes) {
    refuse(plan, available_bytes, planner.longest_context(context, available_bytes));
  }

  const int side_context = options.context > 0 ? std::min(options.side_context, context) : context;
  const size_t wanted = static_cast<size_t>(options.sequences - 1) * plan.caches.peak_frames(side_context);
  const size_t spare = (available_bytes - plan.device_bytes()) / plan.caches.frame_bytes;
  plan.frames += static_cast<int>(std::min(wanted, spare));
  return plan;
}

}  // namespace bellows
