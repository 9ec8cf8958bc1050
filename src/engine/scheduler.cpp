#include "engine/scheduler.h"

#include <algorithm>

#include "base/log.h"

namespace bellows {
namespace {

/// Running replies get a step for each so many prompt rows. On a GPU that costs a long prompt about a sixth
/// of its speed, and keeps the replies faster than anyone reads.
constexpr int kPromptRowsPerReplyTurn = 256;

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
  check_sampling(request.sampling, vocabulary);
}

// A tokenizer may have more ids than the head has rows, and no edit may name those.
Scheduler::Scheduler(DeviceModel& model, const TokenMask& mask, const ReuseOptions& reuse)
    : model_(model),
      mask_(std::min(mask.candidates(), model.vocabulary()), mask.suppressed()),
      keeper_(model, reuse) {
  model_.pool().on_shortage([this] { return relieve_shortage(); });
}

Scheduler::~Scheduler() { model_.pool().on_shortage({}); }

void Scheduler::add(Submission submission) {
  waiting_.push_back(std::make_unique<Task>(std::move(submission), mask_, model_.limits().context));
}

Scheduler::Activity Scheduler::step() {
  drop_ended();
  const bool archive_busy = keeper_.advance();
  admit();
  if (running_.empty()) return archive_busy || !waiting_.empty() ? Activity::Waiting : Activity::Idle;
  const bool reply = has_rows(RowClass::Reply) && (reply_turns_ > 0 || !has_rows(RowClass::Prompt));
  run(reply ? RowClass::Reply : RowClass::Prompt);
  return Activity::Stepped;
}

bool Scheduler::prefill_step() {
  drop_ended();
  admit();
  if (!has_rows(RowClass::Prompt)) return false;
  run(RowClass::Prompt);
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
    return dropped;
  };
  drop_from(waiting_);
  if (drop_from(running_) && idle()) audit();
}

void Scheduler::admit() {
  auto task = waiting_.begin();
  while (task != waiting_.end() && running() < model_.limits().sequences && fits(**task)) {
    if (keeper_.should_wait(**task, running_)) {
      ++task;
      continue;
    }
    keeper_.start(**task);
    running_.push_back(std::move(*task));
    task = waiting_.erase(task);
  }
}

/// Room is set aside for the tokens that are known, and never for a reply that may not come.
bool Scheduler::fits(const Task& task) const {
  std::vector<int> lengths{task.length()};
  for (const auto& other : running_) lengths.push_back(other->length());
  return running_.empty() || model_.pool().could_hold(lengths);
}

/// Running tasks win over waiting ones, and those over the archive and over conversations that may never
/// come back.
bool Scheduler::relieve_shortage() {
  if (keeper_.drop_point()) return true;
  if (keeper_.in_archive_call()) return false;
  if (keeper_.drop_load()) return true;
  const auto youngest = std::ranges::find_if(waiting_.rbegin(), waiting_.rend(),
                                             [](const auto& task) { return task->parked != nullptr; });
  if (youngest == waiting_.rend()) return false;
  log_warning("Host memory is full, so a waiting request of {} tokens will be read again",
              (*youngest)->length());
  (*youngest)->parked.reset();
  return true;
}

bool Scheduler::has_rows(RowClass row_class) const {
  return std::ranges::any_of(running_, [&](const auto& task) { return task->rows_left(row_class) > 0; });
}

/// The shortest prompts go first, so that a chat need not wait behind a document. The oldest is sure of half
/// the step, so that the document cannot starve.
void Scheduler::share_prompt_step() {
  for (const auto& task : running_) {
    if (const int rows = task->rows_left(RowClass::Prompt); rows > 0) shares_.push_back({task.get(), rows});
  }
  if (shares_.empty()) return;
  const Share oldest = shares_.front();
  std::ranges::stable_sort(shares_, {}, &Share::rows);

  int room = model_.limits().prompt_rows;
  int reserved = std::min(oldest.rows, round_up(room / 2, kPromptAlignment));
  for (Share& share : shares_) {
    if (share.task == oldest.task) reserved = 0;
    share.rows = share.task->prompt_rows_within(room - reserved);
    room -= share.rows;
  }
  std::erase_if(shares_, [](Share share) { return share.rows == 0; });
}

void Scheduler::share_reply_step() {
  const StepLimits& limits = model_.limits();
  const int most = std::min(limits.reply_rows_per_sequence, limits.reply_rows / running());
  for (const auto& task : running_) {
    if (const int rows = task->rows_left(RowClass::Reply); rows > 0) {
      shares_.push_back({task.get(), std::min(rows, most)});
    }
  }
}

/// The plan has room for one whole context, so this ends at the latest when only one task is left.
void Scheduler::share_within_pool(RowClass row_class) {
  while (true) {
    shares_.clear();
    row_class == RowClass::Prompt ? share_prompt_step() : share_reply_step();
    int wanted = 0;
    for (const auto& [task, rows] : shares_) wanted += task->sequence->frames_wanted(rows);
    if (model_.pool().make_room(wanted) || running() == 1) return;

    Task& last = *running_.back();
    keeper_.park(last);
    log_warning("The caches are full, so a request waits at {} tokens{}", last.length(),
                last.parked ? "" : " and will be read again");
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
}

void Scheduler::run(RowClass row_class) {
  share_within_pool(row_class);
  if (shares_.empty()) return;
  try {
    run_shares(row_class);
  } catch (const DeviceLost&) {
    throw;
  } catch (const std::exception& error) {
    log_error("A step failed: {}", error.what());
    for (const Share& share : shares_) share.task->fail(error.what());
  }
  reply_turns_ = row_class == RowClass::Prompt ? ceil_div(batch_.size().rows, kPromptRowsPerReplyTurn)
                                               : std::max(reply_turns_ - 1, 0);
  drop_ended();
}

void Scheduler::run_shares(RowClass row_class) {
  batch_.reset(row_class);
  for (const auto& [task, rows] : shares_) {
    const int position = task->sequence->position();
    Row& last = batch_.add(*task->sequence, std::span(task->tokens).subspan(position, rows)).back();
    if (position + rows == task->length())
      last.sampling = task->sampler.next_row(task->length(), batch_.edits);
  }

  const std::span<const Token> drawn = model_.run(batch_);

  int end_row = 0;
  for (const auto& [task, rows] : shares_) {
    end_row += rows;
    task->sequence->commit(rows);
    if (task->sequence->position() == task->length()) task->emit(drawn[end_row - 1]);
  }
  for (const Share& share : shares_) keeper_.after_step(*share.task);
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
