#include "engine/scheduler.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"
#include "engine/admission.h"

namespace bellows {
namespace {

constexpr int kRecentTokens = 32;

bool mostly_off_shortlist(const Task& task, const DeviceModel& model) {
  if (!model.has_drafter() && !model.has_mtp()) return false;
  const auto recent = std::span(task.tokens).last(std::min(task.length(), kRecentTokens));
  return 2 * std::ranges::count_if(recent, [&](Token token) { return !model.on_shortlist(token); }) >
         std::ssize(recent);
}

/// Whether prompts that need only a step each have `rows` left between them.
bool short_prompts_fill(std::span<const std::unique_ptr<Task>> running, int rows) {
  int sum = 0;
  for (const auto& task : running) {
    if (const int left = task->rows_left(RowClass::Prompt); left <= rows) sum += left;
  }
  return sum >= rows;
}

/// The last resort when host memory is short, since it changes a reply. False if no task has one to come.
bool forgo_replay(std::span<const std::unique_ptr<Task>> running) {
  const auto task =
      std::ranges::find_if(running, [](const auto& each) { return each->before_question != nullptr; });
  if (task == running.end()) return false;
  (*task)->forgo_replay();
  return true;
}

/// The system text is kept whole or the request is not served.
void check_system_text(const GenerationRequest& request, const KeyBudget& budget) {
  const bool stays_within = std::ssize(request.prompt) + request.max_tokens <= budget.positions();
  require(!budget.limited() || stays_within || request.focus.system_end <= budget.most_kept(),
          "the system text and tools take {} tokens, and --kv-budget {} can keep {} in view: shorten them or "
          "raise --kv-budget",
          request.focus.system_end, budget.positions(), budget.most_kept());
}

}  // namespace

void check_request(const GenerationRequest& request, const DeviceModel& model) {
  const int vocabulary = model.vocabulary();
  require(!request.prompt.empty(), "the prompt is empty");
  require(std::ssize(request.prompt) < model.limits().context,
          "a prompt of {} tokens leaves no room for a reply in a context of {}: shorten it or raise --ctx",
          request.prompt.size(), model.limits().context);
  for (const Token token : request.prompt) {
    require(token >= 0 && token < vocabulary,
            "the prompt has token id {}, outside the model's range, 0 to {}", token, vocabulary - 1);
  }
  require(request.max_tokens >= 1, "max_tokens must be 1 or more");
  require(request.top_logprobs.value_or(0) >= 0, "top_logprobs must be 0 or more");
  check_sampling(request.sampling, vocabulary);
  check_images(request);
  check_system_text(request, model.plan().caches.budget);
}

// A tokenizer may have more ids than the head has rows, and no edit may name those.
Scheduler::Scheduler(DeviceModel& model, const TokenMask& mask, const EngineOptions& options)
    : model_(model),
      mask_(std::min(mask.candidates(), model.vocabulary()), mask.suppressed()),
      lookup_(options.speculation.lookup && model.limits().reply_rows_per_sequence > 1),
      clock_(options.clock ? options.clock : [since = Stopwatch()] { return Seconds(since.seconds()); }),
      keeper_(model, options.reuse),
      policy_(DraftLimits::of(model), options.speculation.fixed),
      pacer_(model.limits().prompt_rows),
      stepper_(model, mask_.candidates(),
               options.speculation.fixed.value_or(FixedDrafting{}).committed_rows) {
  model_.pool().on_shortage([this] { return relieve_shortage(); });
}

Scheduler::~Scheduler() { model_.pool().on_shortage({}); }

void Scheduler::add(Submission submission) {
  const TokenSink sink = submission.sink;
  try {
    waiting_.push_back(
        std::make_unique<Task>(std::move(submission), mask_, model_, Speculator(acceptance_, lookup_)));
    waiting_.back()->arrival = arrivals_++;
    may_admit_ = true;
  } catch (const std::exception& error) {
    sink({.finish = FinishReason::Failed, .error = error.what()});
  }
}

Scheduler::Activity Scheduler::step() {
  drop_ended();
  const bool archive_busy = keeper_.advance();
  admit();
  if (running_.empty()) return archive_busy || !waiting_.empty() ? Activity::Waiting : Activity::Idle;
  prepare_images();
  if (!has_rows(RowClass::Reply) && !has_rows(RowClass::Prompt)) return Activity::Waiting;
  if (has_rows(RowClass::Reply) && (pacer_.reply_is_due() || !has_rows(RowClass::Prompt))) {
    run_replies();
  } else {
    run_prompts(prompts_hold_others_up());
  }
  return Activity::Stepped;
}

bool Scheduler::prefill_step() {
  drop_ended();
  admit();
  prepare_images();
  if (!has_rows(RowClass::Prompt)) return false;
  run_prompts(false);
  return true;
}

void Scheduler::save_all() {
  for (const auto& task : running_) keeper_.finish(*task);
  for (const auto& task : waiting_) keeper_.finish(*task);
}

void Scheduler::fail_all(const std::string& error) {
  for (const auto& task : running_) task->fail(error);
  for (const auto& task : waiting_) task->fail(error);
  drop_ended();
}

EngineStatus Scheduler::status() const {
  const MemoryPlan& plan = model_.plan();
  const CachePool& pool = model_.pool();
  EngineStatus status = counts_;
  status.waiting = static_cast<int>(waiting_.size());
  status.running = running();
  status.saved_points = keeper_.points();
  status.weight_bytes = plan.weight_bytes + plan.draft_weight_bytes();
  status.working_bytes = plan.budgeted_bytes() - status.weight_bytes - plan.pool_bytes();
  status.device_caches = {pool.frames().in_use() * plan.caches.frame_bytes, plan.pool_bytes()};
  status.host_caches = {pool.host().in_use() * plan.caches.host_frame_bytes(), plan.host_pool_bytes()};
  status.disk = keeper_.disk_use();
  int claimed = 0;
  for (const auto& task : running_) claimed += pool.layout().peak_frames(task->length());
  status.claimed_share =
      std::min(1.0, static_cast<double>(claimed) / (pool.frames().size() + pool.host().size()));
  return status;
}

void Scheduler::drop_ended() {
  // Another thread may cancel at any moment, so each task is asked only once.
  const auto drop_from = [this](auto& tasks) {
    bool dropped = false;
    for (auto task = tasks.begin(); task != tasks.end();) {
      const bool over = (*task)->over();
      if (over) keeper_.finish(**task);
      task = over ? tasks.erase(task) : task + 1;
      dropped |= over;
    }
    may_admit_ |= dropped;
    return dropped;
  };
  drop_from(waiting_);
  if (drop_from(running_) && idle()) audit();
}

/// A request that does not fit holds up those behind it. But while older ones alone keep it out, short ones
/// may pass, since it loses little by that.
void Scheduler::admit() {
  if (!std::exchange(may_admit_, false)) return;
  bool only_short = false;
  for (auto place = waiting_.begin(); place != waiting_.end() && running() < model_.limits().sequences;) {
    Task& task = **place;
    if (only_short && task.length() > model_.limits().prompt_rows) {
      ++place;
    } else if (!fits(task, arrivals_)) {
      if (only_short || fits(task, task.arrival)) return;
      only_short = true;
      ++place;
    } else if (keeper_.should_wait(task, running_)) {
      may_admit_ = true;
      ++place;
    } else if (short_prompts_fill(running_, pacer_.paced_rows()) && keeper_.saved_positions(task) > 0) {
      return;  // Restoring its point now would delay their step, and bring its own no nearer.
    } else {
      start(std::move(*place));
      place = waiting_.erase(place);
    }
  }
}

bool Scheduler::fits(const Task& task, int64_t arrival) const {
  std::vector<const Task*> others;
  for (const auto& other : running_) {
    if (other->arrival < arrival) others.push_back(other.get());
  }
  return has_room(model_.pool(), others, task, keeper_.saved_positions(task));
}

void Scheduler::start(std::unique_ptr<Task> task) {
  const bool first_time = !task->cached_tokens;
  keeper_.start(*task);
  task->prompt_read = std::max(task->prompt_read, std::min(task->sequence->position(), task->prompt_rows));
  if (first_time) task->report({});
  running_.push_back(std::move(task));
}

/// Running tasks win over waiting ones, and those over the archive and over conversations that may never
/// come back.
bool Scheduler::relieve_shortage() {
  if (keeper_.drop_point()) return true;
  if (keeper_.in_archive_call()) return false;
  if (keeper_.drop_load()) return true;
  const auto youngest = std::ranges::find_if(waiting_.rbegin(), waiting_.rend(),
                                             [](const auto& task) { return task->parked != nullptr; });
  if (youngest == waiting_.rend()) return forgo_replay(running_);
  log_warning("Host memory is full, so a waiting request of {} tokens will be read again",
              (*youngest)->length());
  (*youngest)->parked.reset();
  return true;
}

void Scheduler::prepare_images() {
  for (const auto& task : running_) {
    const int position = task->sequence->position();
    task->images.prepare(task->before_question ? task->question_begin : position,
                         position + model_.limits().prompt_rows);
  }
}

bool Scheduler::has_rows(RowClass row_class) const {
  return std::ranges::any_of(
      running_, [&](const auto& task) { return task->rows_left(row_class) > 0 && task->images.ready(); });
}

/// True if there are replies, or one is about to begin.
bool Scheduler::prompts_hold_others_up() const {
  return running() > 1 && std::ranges::any_of(running_, [&](const auto& task) {
           return task->rows_left(RowClass::Prompt) <= pacer_.paced_rows();
         });
}

void Scheduler::run_prompts(bool paced) {
  const int room = paced ? pacer_.paced_rows() : model_.limits().prompt_rows;
  share_within_pool([&] { share_prompt_step(running_, room, shares_); });
  may_admit_ = true;
  attempt([&] {
    encode_images();
    if (shares_.empty()) return;
    // Timing a step forgoes preparing the next one while it runs.
    const Seconds began = paced ? time_when_idle() : Seconds{};
    const int rows = stepper_.read_prompts(shares_);
    pacer_.record_prompt_step(rows, paced ? time_when_idle() - began : Seconds{});
  });
}

void Scheduler::encode_images() {
  for (const Share& share : shares_) {
    Task& task = *share.task;
    const int position = task.sequence->position();
    counts_.images_encoded +=
        task.images.encode(model_, position, position + share.rows, [&task] { return task.over(); });
  }
  std::erase_if(shares_,
                [](const Share& share) { return !share.task->images.empty() && share.task->over(); });
}

void Scheduler::run_replies() {
  share_within_pool([&] { share_reply_step(); });
  attempt([&] {
    const bool replaying = std::ranges::any_of(
        shares_, [](const Share& share) { return share.task->rows_left(RowClass::Reply) > 1; });
    const Drafting drafting = replaying ? Drafting{} : plan_drafts();
    const Seconds began = time_when_idle();
    const StepShape shape = stepper_.run_replies(shares_, drafting);
    const Seconds time = clock_() - began;
    const int tokens = stepper_.accept_replies();
    pacer_.record_reply_step(time);
    if (!replaying && tokens > 0) policy_.record(shape, tokens, time);
  });
}

void Scheduler::share_reply_step() {
  const StepLimits& limits = model_.limits();
  const int most = std::min(limits.reply_rows_per_sequence, limits.reply_rows / running());
  shares_.clear();
  for (const auto& task : running_) {
    if (const int rows = task->rows_left(RowClass::Reply); rows > 0) {
      shares_.push_back({task.get(), std::min({rows, most, task->sequence->rows_in_view()})});
    }
  }
}

Drafting Scheduler::plan_drafts() {
  candidates_.clear();
  for (const Share& share : shares_) {
    const Task& task = *share.task;
    candidates_.push_back(
        {.speculator = &task.speculator,
         .length = task.length(),
         .most_drafts = std::min(model_.limits().reply_rows_per_sequence - 1, task.room_for_drafts()),
         .off_shortlist = mostly_off_shortlist(task, model_)});
  }
  const DraftPlan& plan = policy_.plan(candidates_);
  for (size_t index = 0; index < shares_.size(); ++index) shares_[index].drafts = plan.drafts[index];
  if (std::ranges::any_of(shares_, &Share::drafts) && !make_room_for_shares()) {
    for (Share& share : shares_) share.drafts = 0;  // No task is parked for a guess.
  }
  return plan.drafting;
}

/// The plan has room for one whole context, so this ends at the latest when only one task is left.
void Scheduler::share_within_pool(const std::function<void()>& share) {
  for (share(); !make_room_for_shares() && running() > 1; share()) {
    Task& last = *running_.back();
    keeper_.park(last);
    ++counts_.parked;
    log_warning("The caches are full, so a request waits at {} tokens{}", last.length(),
                last.parked ? "" : " and will be read again");
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
}

bool Scheduler::make_room_for_shares() {
  int wanted = 0;
  for (const Share& share : shares_) model_.choose_view(*share.task->sequence);
  for (const auto& [task, rows, drafts] : shares_) wanted += task->sequence->frames_wanted(rows + drafts);
  return model_.pool().make_room(wanted);
}

void Scheduler::attempt(const std::function<void()>& step) {
  if (shares_.empty()) return;
  ++counts_.steps;
  try {
    step();
    for (const Share& share : shares_) keeper_.after_step(*share.task);
  } catch (const DeviceLost&) {
    throw;
  } catch (const std::exception& error) {
    log_error("A step failed: {}", error.what());
    ++counts_.failed_steps;
    for (const Share& share : shares_) share.task->fail(error.what());
  }
  drop_ended();
}

Seconds Scheduler::time_when_idle() {
  model_.synchronize();
  return clock_();
}

void Scheduler::audit() const {
  const CachePool& pool = model_.pool();
  const int device = pool.frames().in_use();
  const int host = pool.host().in_use();
  if (!pool.audit() || device != pool.idle_frames() || (keeper_.holds_nothing() && device + host > 0)) {
    log_error("Internal error: nothing runs, yet {} device and {} host frames are in use", device, host);
  }
}

}  // namespace bellows
