#include "cli/setup/runtime.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"
#include "cli/setup/plan_report.h"
#include "cli/terminal/progress_bar.h"
#include "forward/warm_tables.h"

namespace bellows {
namespace {

void log_plan(const PlanReport& report) {
  for (const std::string& line : report.lines) log_info("{}", line);
  for (const std::string& warning : report.warnings) log_warning("{}", warning);
}

/// The plan only estimates the driver's own part.
void check_gpu_bytes(size_t held, size_t budget, const EngineFlags& flags) {
  require(
      held <= budget || !asked_budget(flags),
      "the GPU's driver reports {} in use, over the budget of {}: start again if another program just took "
      "memory, or else lower --ctx",
      format_bytes(held), format_bytes(budget));
  log_info("The GPU's driver reports {} in use", format_bytes(held));
}

/// A driver loads each kernel when it is first used, which should not be during a request.
void warm_up_prompts(DeviceModel& model) {
  Sequence sequence(model.pool());
  Batch batch;
  batch.reset(RowClass::Prompt);
  const int rows = std::min({model.limits().prompt_rows, model.limits().context, sequence.rows_in_view()});
  batch.add(sequence, std::vector<Token>(rows));
  model.run(batch);
  model.synchronize();
}

}  // namespace

Runtime::Runtime(const EngineFlags& flags, Model model, TokenMask mask, Token first_added_token)
    : Runtime(flags, plan_options(flags), std::move(model), std::move(mask), first_added_token) {}

Runtime::Runtime(const EngineFlags& flags, const PlanOptions& options, Model model, TokenMask mask,
                 Token first_added_token)
    : model_(std::move(model)),
      mask_(std::move(mask)),
      engine_options_{.reuse = {.enabled = flags.reuse},
                      .speculation = {.lookup = flags.lookup},
                      .max_queue = flags.max_queue},
      workers_(flags.threads),
      devices_(flags, workers_) {
  const DeviceKind device = chosen_device(flags);
  RankGroup& ranks = devices_.connect();
  const Budget budget = choose_budget(flags, devices_.machine(), model_, backend());
  const MemoryPlan plan = plan_within(budget, flags, options, model_, backend());
  if (plan.tower_weight_bytes == 0) model_.vision = nullptr;
  log_info("{} on {}, which has {} free", model_.family, backend().name(),
           format_bytes(devices_.machine().device.free));
  log_plan({plan, budget, flags});

  if (!flags.session_dir.empty()) {
    require(plan.host_frames > 0, "--session-dir needs host memory for conversations: raise --host-gib");
    const auto limit_bytes = static_cast<size_t>(flags.session_dir_gib * kGiB);
    session_folder_.emplace(flags.session_dir, limit_bytes, model_, plan.caches);
  }

  const Stopwatch stopwatch;
  device_model_ =
      std::make_unique<DeviceModel>(model_, plan, backend(), workers_,
                                    DeviceModelOptions{.candidates = mask_.candidates(),
                                                       .first_added_token = first_added_token,
                                                       .record_replies = device == DeviceKind::Cuda,
                                                       .progress = make_progress_bar(),
                                                       .ranks = &ranks});
  if (device == DeviceKind::Cuda) {
    const size_t free_ram = devices_.machine().free_ram;
    warming_ = warm_tables(model_, free_ram - std::min(free_ram, budget.host_bytes));
    warm_up_prompts(*device_model_);
    check_gpu_bytes(gpu_bytes(), devices_.ranks_on_each() * budget.device_bytes, flags);
  }
  if (session_folder_) session_dir_.emplace(*session_folder_, device_model_->pool());
  log_info("Loaded in {:.1f} s", stopwatch.seconds());
}

TokenSource& Runtime::engine() {
  if (engine_) return *engine_;
  EngineOptions options = engine_options_;
  if (session_dir_) options.reuse.archive = &*session_dir_;
  return engine_.emplace(device_model(), mask_, options);
}

}  // namespace bellows
