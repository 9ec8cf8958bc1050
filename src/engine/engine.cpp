#include "engine/engine.h"

#include <chrono>

#include "base/log.h"

namespace bellows {
namespace {

constexpr std::chrono::milliseconds kArchivePoll{1};

}  // namespace

Engine::Engine(DeviceModel& model, const TokenMask& mask, const ReuseOptions& reuse)
    : model_(model),
      scheduler_(model, mask, reuse),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

Ticket Engine::submit(GenerationRequest request, TokenSink sink) {
  check_request(request, model_);
  auto cancelled = std::make_shared<std::atomic<bool>>(false);
  {
    const std::scoped_lock lock(mutex_);
    require(healthy_, "the device is lost: restart the program");
    queue_.push_back({std::move(request), std::move(sink), cancelled});
  }
  queued_.notify_one();
  return Ticket(std::move(cancelled));
}

void Engine::serve(const std::stop_token& stop) {
  std::string why_it_ended = "the engine is shutting down";
  try {
    while (!stop.stop_requested()) take_queue(stop, scheduler_.step());
    wind_down(why_it_ended);
  } catch (const std::exception& error) {
    log_error("The engine has stopped: {}", error.what());
    why_it_ended = error.what();
  }

  std::vector<Submission> never_started;
  {
    const std::scoped_lock lock(mutex_);
    healthy_ = false;
    never_started.swap(queue_);
  }
  scheduler_.fail_all(why_it_ended);
  for (const Submission& submission : never_started) {
    if (!*submission.cancelled) submission.sink({.finish = FinishReason::Failed, .error = why_it_ended});
  }
}

void Engine::take_queue(const std::stop_token& stop, Scheduler::Activity last) {
  std::vector<Submission> arrived;
  {
    std::unique_lock lock(mutex_);
    const auto any_queued = [&] { return !queue_.empty(); };
    if (last == Scheduler::Activity::Idle) queued_.wait(lock, stop, any_queued);
    if (last == Scheduler::Activity::Waiting) queued_.wait_for(lock, stop, kArchivePoll, any_queued);
    arrived.swap(queue_);
  }
  for (Submission& submission : arrived) scheduler_.add(std::move(submission));
}

void Engine::wind_down(const std::string& why) {
  scheduler_.save_all();
  scheduler_.fail_all(why);
  while (scheduler_.step() != Scheduler::Activity::Idle) std::this_thread::sleep_for(kArchivePoll);
}

}  // namespace bellows
