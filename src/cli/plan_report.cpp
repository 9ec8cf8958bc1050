#include "cli/plan_report.h"

#include <fmt/format.h>

#include "base/units.h"

namespace bellows {
namespace {

std::vector<PlanReport::Part> parts_of(const MemoryPlan& plan) {
  const size_t spilled =
      plan.tiered ? plan.caches.spilled_frames(plan.limits().context, plan.frames) * plan.caches.frame_bytes
                  : 0;
  return {{"weights", "weights", plan.weight_bytes, plan.streaming.host_bytes},
          {"caches", "caches", plan.pool_bytes(), spilled},
          {"far_cache", "far cache", plan.far_cache_bytes, 0},
          {"saved_points", "saved conversations", 0, plan.host_pool_bytes() - spilled},
          {"working_space", "working space", plan.working_bytes(), plan.pinned_bytes()},
          {"program", "driver and program", plan.driver_bytes, plan.process_bytes}};
}

std::string table_row(std::string_view name, std::string_view device, std::string_view host) {
  return fmt::format("{:<20}{:>11}{:>11}", name, device, host);
}

std::string table_row(std::string_view name, size_t device_bytes, size_t host_bytes) {
  const auto cell = [](size_t bytes) { return bytes > 0 ? format_bytes(bytes) : "-"; };
  return table_row(name, cell(device_bytes), cell(host_bytes));
}

std::string tiers_note(const MemoryPlan& plan) {
  if (!plan.tiered) return "Caches: a whole context stays on the device";
  const std::string cache = plan.far_cache_slots > 0
                                ? fmt::format("behind a cache of {} a layer", plan.far_cache_slots)
                                : "and are read from there";
  return fmt::format("Caches: far-block means spill to host memory, {}; results do not change", cache);
}

std::string lossy_note(const std::vector<std::string_view>& lossy) {
  std::string names;
  for (const std::string_view name : lossy) names += fmt::format("{}{}", names.empty() ? "" : ", ", name);
  return "Lossy: " + (names.empty() ? "nothing" : names);
}

}  // namespace

PlanReport::PlanReport(const MemoryPlan& plan, const Budget& budget, DeviceKind device)
    : parts(parts_of(plan)) {
  if (plan.head == HeadFormat::Int8) lossy.emplace_back("int8 head");
  if (plan.cache == CacheFormat::Int8) lossy.emplace_back("int8 caches");

  lines.push_back(table_row("", device == DeviceKind::Cuda ? "GPU" : "device", "host"));
  for (const Part& part : parts) {
    if (part.device_bytes + part.host_bytes == 0) continue;
    lines.push_back(table_row(part.name, part.device_bytes, part.host_bytes));
  }
  lines.push_back(table_row("in all, at the most", plan.budgeted_bytes(), plan.host_bytes()));
  lines.push_back(table_row("limit", budget.device_bytes, budget.host_bytes));

  const StepLimits& limits = plan.limits();
  lines.push_back("Budget: from " + budget.origin);
  lines.push_back(fmt::format("Context: {} tokens; up to {} {} at once; prompts in steps of {}",
                              limits.context, limits.sequences,
                              limits.sequences == 1 ? "request" : "requests", limits.prompt_rows));
  lines.push_back(tiers_note(plan));
  lines.push_back(lossy_note(lossy));

  if (!plan.streaming.layers.empty()) {
    warning = fmt::format(
        "The weights exceed the budget, so {} of {} layers ({}) stream from host memory at every step. "
        "Decoding will be much slower than with a larger budget or a smaller build",
        plan.streaming.layers.size(), plan.caches.layers.size(), format_bytes(plan.streaming.host_bytes));
  }
}

}  // namespace bellows
