#include "cli/runtime.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/progress_bar.h"

namespace bellows {
namespace {

constexpr int kGpuPromptRows = 2048;
constexpr int kCpuPromptRows = 256;  // longer chunks are no faster there, and delay cancellation

/// The driver takes memory of its own for kernels and recordings, after the plan is made.
constexpr size_t kDriverHeadroom = 256 * kMiB;
constexpr size_t kDesktopHeadroom = 512 * kMiB;

std::unique_ptr<Backend> make_backend(const EngineFlags& flags, WorkerPool& workers) {
  if (chosen_device(flags) == DeviceKind::Cpu) return make_cpu_backend(flags.precision, workers);
  require(flags.precision == Precision::Fast,
          "--precision exact runs only on the CPU: leave out --device cuda");
  return make_cuda_backend(flags.gpu);
}

/// Someone who names a context gets it if at all possible. Otherwise other programs keep some room.
size_t headroom(DeviceKind device, const PlanOptions& options, size_t free_bytes) {
  const bool courteous = options.context == 0;
  if (device == DeviceKind::Cpu) return courteous ? free_bytes / 4 : 0;
  return std::min(free_bytes, kDriverHeadroom + (courteous ? kDesktopHeadroom : 0));
}

/// A driver loads each kernel when it is first used, which should not be during a request.
void warm_up_prompts(DeviceModel& model) {
  Sequence sequence(model.pool());
  Batch batch;
  batch.reset(RowClass::Prompt);
  batch.add(sequence, std::vector<Token>(std::min(model.limits().prompt_rows, model.limits().context)));
  model.run(batch);
  model.synchronize();
}

}  // namespace

DeviceKind chosen_device(const EngineFlags& flags) {
  if (flags.device) return *flags.device;
  return flags.precision == Precision::Fast && cuda_device_present() ? DeviceKind::Cuda : DeviceKind::Cpu;
}

PlanOptions plan_options(const EngineFlags& flags) {
  const int default_rows = chosen_device(flags) == DeviceKind::Cuda ? kGpuPromptRows : kCpuPromptRows;
  const HeadFormat default_head = flags.precision == Precision::Exact ? HeadFormat::Stored : HeadFormat::Int8;
  return {.context = flags.context,
          .sequences = flags.max_batch > 0 ? flags.max_batch : 4,
          .prompt_rows = flags.prefill_chunk > 0 ? flags.prefill_chunk : default_rows,
          .head = flags.head.value_or(default_head)};
}

Runtime::Runtime(const EngineFlags& flags, Model model, TokenMask mask)
    : Runtime(flags, plan_options(flags), std::move(model), std::move(mask)) {}

Runtime::Runtime(const EngineFlags& flags, const PlanOptions& options, Model model, TokenMask mask)
    : model_(std::move(model)),
      mask_(std::move(mask)),
      workers_(flags.threads),
      backend_(make_backend(flags, workers_)) {
  const DeviceKind device = chosen_device(flags);
  const size_t free_bytes = backend_->memory().free;
  const MemoryPlan plan =
      plan_memory(model_, options, *backend_, free_bytes - headroom(device, options, free_bytes));
  log_info("{} on {}, which has {} free", model_.family, backend_->name(), format_bytes(free_bytes));
  log_info("Memory: {}", plan.summary());

  const Stopwatch stopwatch;
  device_model_ =
      std::make_unique<DeviceModel>(model_, plan, *backend_, workers_,
                                    DeviceModelOptions{.candidates = mask_.candidates(),
                                                       .record_replies = device == DeviceKind::Cuda,
                                                       .progress = make_progress_bar()});
  if (device == DeviceKind::Cuda) warm_up_prompts(*device_model_);
  log_info("Loaded in {:.1f} s", stopwatch.seconds());
}

TokenSource& Runtime::engine() { return engine_ ? *engine_ : engine_.emplace(device_model(), mask_); }

}  // namespace bellows
