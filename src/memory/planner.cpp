#include "memory/planner.h"

#include "arch/shard.h"
#include "backend/ops/experts.h"
#include "base/units.h"
#include "memory/far_caches.h"
#include "memory/retrieval_buffers.h"
#include "memory/step_buffers.h"
#include "memory/vision_buffers.h"

namespace bellows {
namespace {

constexpr int kModestContext = 2048;
constexpr int kLeastFarCacheSlots = 1024;
constexpr int kMostFarCacheSlots = 8192;

/// The most block means that a layer of one sequence has.
int most_blocks(const CacheLayout& caches) {
  int blocks = 0;
  for (const StreamRule& rule : caches.streams) {
    if (rule.spills()) blocks = std::max(blocks, caches.limits.context / rule.extent);
  }
  return blocks;
}

size_t far_cache_bytes(const MemoryPlan& plan, int slots, bool borrows) {
  Arena counter;
  [[maybe_unused]] const FarCaches far_caches(plan.caches, slots, counter,
                                              borrows ? plan.prompt_only : std::vector<Gap>{});
  return counter.used();
}

size_t tower_weight_bytes(const Model& model, const Footprint& footprint) {
  return model.vision ? vision_host_bytes(*model.vision, footprint) : 0;
}

}  // namespace

void set_far_cache(MemoryPlan& plan, int slots, bool borrows) {
  plan.far_cache_slots = round_up(slots, FarCache::kWays);
  plan.far_cache_borrows = borrows;
  plan.far_cache_bytes = far_cache_bytes(plan, plan.far_cache_slots, borrows);
}

int wanted_context(const Model& model, const PlanOptions& options) {
  if (options.context > 0) return options.context;
  const int most = std::min(model.max_context, kLongestContext);
  return options.most_context > 0 ? std::min(most, options.most_context) : most;
}

size_t parts_bytes(const Model& model, const CacheLayout& caches) {
  return Arena::padded(sizeof(float) * caches.ranks * caches.step_rows() *
                       FloatRows::stride_for(model.residual.width));
}

size_t pinned_weight_bytes(const Model& model, const Footprint& footprint) {
  return draft_table_bytes(model) + tower_weight_bytes(model, footprint);
}

Planner::Planner(const Model& model, const PlanOptions& options, const Footprint& footprint, size_t budget)
    : model_(shard_of(model, 0, options.ranks)),
      options_(options),
      footprint_(footprint),
      specs_(all_specs(model_, options.head)),
      layer_bytes_(layer_matrix_bytes(model_, footprint)),
      weight_bytes_(weight_bytes(model_, options.head, footprint)),
      all_experts_(resident_experts(model, footprint)) {
  if (!all_experts_.layers.empty()) reserve_for_experts(budget);
}

std::optional<MemoryPlan> Planner::fit(int context, size_t budget, size_t host_limit) const {
  const std::vector<MemoryPlan> variants = resident_variants(context);
  const bool may_stream = options_.stream_weights && options_.ranks == 1 && context <= kStreamedContext;
  for (int streamed = 0; streamed <= (may_stream ? std::ssize(layer_bytes_) : 0); ++streamed) {
    for (MemoryPlan plan : variants) {
      stream(plan, streamed);
      if (!take_host(plan, host_limit)) continue;
      const auto fits = [&] { return plan.budgeted_bytes() <= budget && (streamed == 0 || modest(plan)); };
      // What spills leaves more of the device to the experts' cache.
      if (experts_get_rest_ || !fits()) tier(plan);
      if (fits()) return plan;
    }
  }
  return std::nullopt;
}

int Planner::longest(int most, size_t budget) const {
  if (experts_get_rest_ && options_.context == 0 && options_.kv_budget == 0)
    most = std::min(most, kStreamedContext);
  const auto fits = [&](int context) { return fit(context, budget, options_.host_limit).has_value(); };
  return fits(most) ? most : last_passing(0, most - 1, fits);
}

MemoryPlan Planner::resident(int context, int prompt_rows, DraftBits bits) const {
  const StepLimits limits = limits_for(context, prompt_rows);
  MemoryPlan plan{
      .head = model_.head.format().in_blocks() ? HeadFormat::Stored : options_.head,
      .cache = options_.cache,
      .draft_bits = bits,
      .caches = {model_, limits, footprint_.cache_element_bytes(), options_.cache, options_.kv_budget},
      .experts = reserved_experts_,
      .mtp_experts = mtp_experts(model_, bits.mtp, footprint_),
      .weight_bytes = weight_bytes_ + expert_reserve_,
      .drafter_weight_bytes = drafter_weight_bytes(model_, bits.drafter, footprint_),
      .mtp_weight_bytes = mtp_weight_bytes(model_, bits.mtp, footprint_),
      .driver_bytes = options_.driver_bytes,
      .process_bytes = options_.process_bytes,
      .draft_table_bytes = draft_table_bytes(model_),
      .tower_weight_bytes = tower_weight_bytes(model_, footprint_)};
  plan.caches.ranks = options_.ranks;
  plan.frames = plan.caches.peak_frames(context);

  Arena counter;
  plan.prompt_only = Activations(model_, limits, footprint_.operand_element_bytes(), counter).prompt_only;
  plan.activation_bytes = std::max(counter.used(), weighing_bytes(model_, plan.caches));

  plan.prompt_input_bytes = input_bytes(plan.caches, RowClass::Prompt);
  plan.reply_input_bytes = input_bytes(plan.caches, RowClass::Reply);
  plan.scratch_bytes = Arena::padded(scratch_bytes(limits, bits));
  if (options_.ranks > 1) plan.parts_bytes = parts_bytes(model_, plan.caches);
  plan.table_bytes = Arena::padded(sizeof(int32_t) * limits.sequences * plan.caches.table_entries);
  if (model_.vision) lend_to_tower(plan);
  return plan;
}

bool Planner::settle_experts(MemoryPlan& plan, size_t budget) const {
  if (plan.experts.cached_layers() == 0) return true;
  const CacheLayout& caches = plan.caches;
  const int context = caches.limits.context;
  size_t device_room = expert_reserve_;
  if (experts_get_rest_) {
    const size_t side_requests =
        caches.frame_bytes * (options_.sequences - 1) * caches.peak_frames(std::min(context, kModestContext));
    const size_t rest = budget - plan.budgeted_bytes();
    device_room += rest - std::min(rest, side_requests);
  }
  const int spare = spare_host_frames(plan) - (plan.tiered ? caches.spilled_frames(context, plan.frames) : 0);
  const size_t host_room =
      options_.host_limit == 0 ? 0 : plan.experts.host_bytes() + std::max(0, spare) * caches.frame_bytes;

  auto placement = place_experts(all_experts_, options_.expert_source, device_room, host_room);
  if (!placement) return false;
  plan.experts = *std::move(placement);
  plan.weight_bytes += plan.experts.device_bytes() - expert_reserve_;
  plan.host_frames = 0;
  return take_host(plan, options_.host_limit);
}

void Planner::reserve_for_experts(size_t budget) {
  const auto reserve = [&](size_t bytes) {
    expert_reserve_ = bytes;
    reserved_experts_ = place_experts(all_experts_, ExpertSource::Mapped, bytes, 0).value_or(all_experts_);
  };
  const size_t least = least_expert_bytes(all_experts_, options_.expert_source);
  const size_t asked = options_.expert_cache_bytes.value_or(kUnlimited);
  require(asked >= least, "this model's experts need at least {} of the device: raise --expert-cache-gib",
          format_bytes(least));
  reserve(std::min(asked, all_experts_.device_bytes()));
  if (options_.expert_cache_bytes) return;

  const int wanted = wanted_context(model_, options_);
  const int context =
      options_.context > 0 || options_.kv_budget > 0 ? wanted : std::min(wanted, kStreamedContext);
  const auto plan = fit(context, budget, options_.host_limit);
  experts_get_rest_ = !plan || !plan->streaming.layers.empty();
  if (experts_get_rest_) reserve(least);
}

std::vector<MemoryPlan> Planner::resident_variants(int context) const {
  const DraftBits bits = options_.draft_bits;
  const int least_rows = options_.least_prompt_rows > 0 ? options_.least_prompt_rows : options_.prompt_rows;
  std::vector<MemoryPlan> variants;
  for (int rows = options_.prompt_rows; variants.empty() || rows >= least_rows; rows /= 2) {
    variants.push_back(resident(context, rows, bits));
    if (model_.drafter && bits.drafter == 4) variants.push_back(resident(context, rows, {3, bits.mtp}));
  }
  return variants;
}

void Planner::lend_to_tower(MemoryPlan& plan) const {
  const size_t lent = plan.activation_bytes + plan.input_bytes() + plan.scratch_bytes;
  const size_t needed = vision_workspace_bytes(*model_.vision, footprint_);
  if (needed > lent) plan.activation_bytes += Arena::padded(needed - lent);
}

void Planner::stream(MemoryPlan& plan, int layers) const {
  plan.streaming = spread_streaming(layer_bytes_, layers);
  plan.weight_bytes += Streaming::kPlaces * plan.streaming.place_bytes;
  plan.weight_bytes -= plan.streaming.host_bytes;
}

bool Planner::modest(const MemoryPlan& plan) const {
  return plan.limits().context <= kModestContext || plan.pool_bytes() <= weight_bytes_ / 12;
}

bool Planner::take_host(MemoryPlan& plan, size_t limit) const {
  if (limit == 0) return plan.streaming.layers.empty();
  if (plan.host_bytes() > limit) return false;
  // Enough for any machine, and few enough to count in an int.
  constexpr size_t kMostFrames = 1 << 22;
  plan.host_frames =
      static_cast<int>(std::min(kMostFrames, (limit - plan.host_bytes()) / plan.caches.host_frame_bytes()));
  return plan.streaming.layers.empty() || spare_host_frames(plan) >= 0;
}

int Planner::spare_host_frames(const MemoryPlan& plan) const {
  return plan.host_frames - options_.saved_points * plan.caches.point_frames(plan.limits().context);
}

bool Planner::tier(MemoryPlan& plan) const {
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

StepLimits Planner::limits_for(int context, int prompt_rows) const {
  const int reply_rows = std::min(options_.sequences * options_.reply_rows_per_sequence, kMaxReplyRows);
  return {.prompt_rows = round_up(std::min(prompt_rows, context), kPromptAlignment),
          .reply_rows = *std::ranges::lower_bound(kReplyBuckets, reply_rows),
          .reply_rows_per_sequence = options_.reply_rows_per_sequence,
          .sequences = options_.sequences,
          .context = context};
}

size_t Planner::input_bytes(const CacheLayout& caches, RowClass row_class) const {
  Arena view_spans;
  take_view_spans(caches, view_spans);
  return view_spans.used() + Arena::padded(step_input_bytes(model_, caches.limits, row_class)) +
         Arena::padded(sizeof(PageTableEdit) * caches.peak_edits());
}

size_t Planner::scratch_bytes(const StepLimits& limits, DraftBits bits) const {
  size_t bytes = std::max(footprint_.scratch_bytes(model_.residual, limits),
                          footprint_.sampling_scratch_bytes(model_.vocabulary, limits));
  for (const LinearSpec& spec : specs_) bytes = std::max(bytes, footprint_.scratch_bytes(spec, limits));
  bytes = std::max(bytes, draft_scratch_bytes(model_, bits, limits, footprint_));
  const auto of_mixer = [&](const auto& mixer) { return footprint_.scratch_bytes(mixer.shape, limits); };
  for (const Layer& layer : model_.layers) bytes = std::max(bytes, std::visit(of_mixer, layer.mixer));
  for (const Layer& layer : model_.layers) {
    if (layer.experts)
      bytes = std::max(bytes, footprint_.scratch_bytes(ExpertSpec::of(*layer.experts), limits));
  }
  return bytes;
}

void spend_rest(MemoryPlan& plan, const PlanOptions& options, size_t budget) {
  const CacheLayout& caches = plan.caches;
  if (plan.tiered && !options.far_cache_slots) {
    const size_t room = budget - plan.budgeted_bytes() + plan.far_cache_bytes;
    const auto most_slots = [&](bool borrows) {
      return FarCache::kWays *
             last_passing(plan.far_cache_slots / FarCache::kWays,
                          std::min(kMostFarCacheSlots, most_blocks(caches)) / FarCache::kWays, [&](int sets) {
                            return far_cache_bytes(plan, sets * FarCache::kWays, borrows) <= room;
                          });
    };
    // A cache that borrows starts cold after each prompt step, so it has to be larger to be worth that.
    // Ranks differ in their gaps, since only the first serves the draft models.
    const bool borrows = options.ranks == 1 && 2 * most_slots(true) >= 3 * most_slots(false);
    set_far_cache(plan, most_slots(borrows), borrows);
  }

  const int context = caches.limits.context;
  const int side_context = options.context > 0 ? std::min(options.side_context, context) : context;
  const size_t wanted = caches.peak_frames(context) +
                        static_cast<size_t>(options.sequences - 1) * caches.peak_frames(side_context);
  const size_t spare = (budget - plan.budgeted_bytes()) / caches.frame_bytes;
  plan.frames = static_cast<int>(std::min(wanted, plan.frames + spare));
}

}  // namespace bellows
