#include "cli/bench.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <random>
#include <thread>

#include "arch/read_model.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/model_source.h"
#include "cli/progress_bar.h"
#include "cli/runtime.h"
#include "memory/traffic.h"

namespace bellows {
namespace {

constexpr int kWarmSteps = 4;
/// A reply's first step ends the prefill and its last saves the conversation, so neither is timed.
constexpr int kEndSteps = 2;
constexpr double kGB = 1e9;

/// The most resident memory, mapped files apart, since it was made. The kernel's own peak counts them.
class HostMemoryWatch {
 public:
  [[nodiscard]] size_t peak_bytes() const { return std::max(peak_.load(), anonymous_bytes()); }

 private:
  static size_t anonymous_bytes() {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "RssAnon:") continue;
    size_t kibibytes = 0;
    status >> kibibytes;
    return kibibytes * 1024;
  }

  std::atomic<size_t> peak_ = 0;
  std::jthread sampler_{[this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      peak_ = peak_bytes();
    }
  }};
};

/// The tokens of a reply, each of which takes a step.
struct Reply {
  /// Near the context's end, it gives up its warming steps and then two of the timed ones.
  Reply(int steps, int room)
      : tokens(std::min(kEndSteps + kWarmSteps + steps, room)), timed(std::min(steps, tokens - kEndSteps)) {}

  int tokens;
  int timed;
};

struct Timing {
  double prefill_seconds = 0;  // until every sequence has its first token
  double step_seconds = 0;
  int last_token = 0;      // the length that each sequence reached
  uint64_t far_reads = 0;  // of spilled block means through the far cache, in the timed steps
  uint64_t far_misses = 0;

  [[nodiscard]] double hit_rate() const {
    return 1 - static_cast<double>(far_misses) / static_cast<double>(far_reads);
  }
};

struct Result {
  int depth = 0;
  int batch = 0;
  Timing timing;
  size_t bytes_per_step = 0;
  double read_bytes_per_second = 0;
  size_t peak_gpu_bytes = 0;
  size_t peak_host_bytes = 0;

  [[nodiscard]] double prefill_rate() const { return 1.0 * depth * batch / timing.prefill_seconds; }
  [[nodiscard]] double decode_rate() const { return batch / timing.step_seconds; }
};

GenerationRequest random_request(int depth, int max_tokens, int vocabulary, uint64_t seed) {
  GenerationRequest request{.prompt = std::vector<Token>(depth),
                            .sampling = {.temperature = 1, .top_k = 20, .top_p = 0.95F, .seed = seed},
                            .max_tokens = max_tokens};
  std::mt19937_64 random(seed);
  for (Token& token : request.prompt) token = static_cast<Token>(random() % vocabulary);
  return request;
}

Timing time_requests(Runtime& runtime, int depth, int batch, int steps, const ReuseOptions& reuse) {
  DeviceModel& model = runtime.device_model();
  const Reply reply(steps, model.limits().context - depth);
  int tokens = 0;
  std::string error;
  const TokenSink sink = [&](const TokenEvent& event) {
    tokens += static_cast<int>(event.tokens.size());
    if (event.finish == FinishReason::Failed) error = event.error;
  };
  // A new scheduler remembers no conversation, so every prompt is read whole.
  Scheduler scheduler(model, runtime.mask(), reuse);
  for (int index = 0; index < batch; ++index) {
    const uint64_t seed = static_cast<uint64_t>(depth) * kMaxReplyRows + index;
    scheduler.add({random_request(depth, reply.tokens, model.vocabulary(), seed), sink});
  }
  const auto time_steps = [&](int count) {
    const Stopwatch stopwatch;
    const int expected = tokens + count * batch;
    for (int step = 0; step < count; ++step) scheduler.step();
    require(error.empty(), "{}", error);
    require(tokens == expected, "{} sequences of depth {} do not fit at once: lower --batch or --depth",
            batch, depth);
    return stopwatch.seconds();
  };

  Timing timing;
  const Stopwatch prefill;
  while (scheduler.prefill_step()) continue;
  time_steps(1);
  timing.prefill_seconds = prefill.seconds();
  time_steps(reply.tokens - reply.timed - kEndSteps);

  const FarCache::Counters before = model.far_cache_counters();
  timing.step_seconds = time_steps(reply.timed) / reply.timed;
  const FarCache::Counters after = model.far_cache_counters();
  timing.far_reads = after.reads - before.reads;
  timing.far_misses = after.misses - before.misses;

  time_steps(1);
  timing.last_token = depth + tokens / batch;
  return timing;
}

void print_json(const Result& result, const std::string& model, const std::string& device) {
  const Json object{
      {"model", model},
      {"device", device},
      {"depth", result.depth},
      {"batch", result.batch},
      {"last_token", result.timing.last_token},
      {"prefill_s", result.timing.prefill_seconds},
      {"prefill_tok_s", result.prefill_rate()},
      {"step_ms", 1e3 * result.timing.step_seconds},
      {"decode_tok_s", result.decode_rate()},
      {"far_cache_hit_rate", result.timing.far_reads > 0 ? Json(result.timing.hit_rate()) : Json()},
      {"bytes_per_step", result.bytes_per_step},
      {"read_gb_s", result.read_bytes_per_second / kGB},
      {"peak_gpu_bytes", result.peak_gpu_bytes},
      {"peak_host_bytes", result.peak_host_bytes}};
  fmt::println("{}", object.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void print_text(const Result& result) {
  const double step_rate = static_cast<double>(result.bytes_per_step) / result.timing.step_seconds;
  fmt::println("depth {}, batch {}, decoded to token {}", result.depth, result.batch,
               result.timing.last_token);
  fmt::println("  prefill  {:.2f} s, {:.0f} tok/s", result.timing.prefill_seconds, result.prefill_rate());
  fmt::println("  decode   {:.3f} ms a step, {:.1f} tok/s", 1e3 * result.timing.step_seconds,
               result.decode_rate());
  if (result.timing.far_reads > 0) {
    fmt::println("  spilled  {} block means read, {:.1f}% from the far cache", result.timing.far_reads,
                 100 * result.timing.hit_rate());
  }
  fmt::println("  traffic  {} a step at {:.1f} GB/s; plain reads reach {:.1f} GB/s",
               format_bytes(result.bytes_per_step), step_rate / kGB, result.read_bytes_per_second / kGB);
  fmt::println("  host     {} at the peak, mapped files apart", format_bytes(result.peak_host_bytes));
  if (result.peak_gpu_bytes > 0)
    fmt::println("  GPU      {} at the peak", format_bytes(result.peak_gpu_bytes));
}

PlanOptions plan_for(const BenchOptions& options, const Model& model) {
  PlanOptions plan = plan_options(options.engine);
  const int deepest = *std::ranges::max_element(options.depths);
  const int context = plan.context > 0 ? plan.context : model.max_context;
  const int least = std::max(options.steps, kEndSteps + 1);
  require(deepest <= context - least,
          "depth {} and a reply of {} tokens exceed the context of {}: lower --depth or --steps", deepest,
          least, context);
  const int length = deepest + Reply(options.steps, context - deepest).tokens;
  if (plan.context == 0) plan.context = length;
  plan.sequences = std::max(plan.sequences, options.batch);
  if (options.batch > 1) plan.side_context = length;
  return plan;
}

}  // namespace

int run_bench(const BenchOptions& options) {
  const HostMemoryWatch host;
  Model description = read_model(open_checkpoint(options.engine.model, make_progress_bar()));
  const PlanOptions steps = plan_for(options, description);
  const TokenMask mask(description.vocabulary);
  Runtime runtime(options.engine, steps, std::move(description), mask);
  Backend& backend = runtime.backend();
  const MemoryPlan& plan = runtime.device_model().plan();

  const ReuseOptions reuse{.enabled = options.engine.reuse};
  time_requests(runtime, std::min(options.depths.front(), kPromptAlignment + 1), 1, 1, reuse);  // to warm up
  for (const int depth : options.depths) {
    Result result{depth, options.batch, time_requests(runtime, depth, options.batch, options.steps, reuse)};
    result.bytes_per_step = decode_traffic(runtime.model(), plan, depth + options.steps / 2, options.batch);
    result.read_bytes_per_second = backend.measure_read_bandwidth(runtime.device_model().weight_memory());
    result.peak_host_bytes = host.peak_bytes();
    if (chosen_device(options.engine) == DeviceKind::Cuda) {
      // Nothing is freed after the start, so the present is the peak.
      result.peak_gpu_bytes = runtime.gpu_bytes();
      // The driver maps these like files. Host frames are ordinary memory, which the watch has seen.
      result.peak_host_bytes += plan.pinned_bytes() + plan.streaming.host_bytes;
    }
    options.json ? print_json(result, options.engine.model, backend.name()) : print_text(result);
    std::fflush(stdout);
  }
  return 0;
}

}  // namespace bellows
