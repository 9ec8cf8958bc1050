#include "engine/scheduler.h"

#include <algorithm>

#include "base/log.h"
#include "engine/sampler.h"

namespace bellows {
namespace {

/// Running replies get a step for each so many prompt rows. On a GPU that costs a long prompt about a sixth
/// of its speed, and keeps the replies faster than anyone reads.
constexpr int kPromptRowsPerReplyTurn = 256;

int align_down(int rows) { return rows / kPromptAlignment * kPromptAlignment; }

}  // namespace

struct Scheduler::Task {
  Task(Submission submission, const TokenMask& mask, int context)
      : sampler(submission.request, mask),
        tokens(std::move(submission.request.prompt)),
        stop_tokens(std::move(submission.request.stop_tokens)),
        prompt_rows(length() - 1),
        longest(length() + std::min(submission.request.max_tokens, context - length())),
        sink(std::move(submission.sink)),
        cancelled(std::move(submission.cancelled)) {}

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] bool over() const { return finished || (cancelled && *cancelled); }

  /// Its next rows of this class. Those of a reply are one, except while it is replayed.
  [[nodiscard]] int rows_left(RowClass row_class) const {
    const int position = sequence->position();
    if (position < prompt_rows) return row_class == RowClass::Prompt ? prompt_rows - position : 0;
    return row_class == RowClass::Reply ? length() - position : 0;
  }

  void emit(Token token) {
    tokens.push_back(token);
    sampler.accept(token);
    TokenEvent event{.tokens = {token}};
    if (length() == longest) event.finish = FinishReason::Length;
    if (std::ranges::find(stop_tokens, token) != stop_tokens.end()) {
      event.finish = FinishReason::Stop;
    }
    finished = event.finish.has_value();
    sink(std::move(event));
  }

  void fail(const std::string& error) {
    if (over()) return;
    finished = true;
    sink({.finish = FinishReason::Failed, .error = error});
  }

  Sampler sampler;
  std::vector<Token> tokens;  // the prompt, then the reply so far
  std::vector<Token> stop_tokens;
  int prompt_rows;  // the prompt's last token runs as a reply row, so that prompt rows never need logits
  int longest;
  TokenSink sink;
  std::shared_ptr<const std::atomic<bool>> cancelled;
  std::unique_ptr<Sequence> sequence;  // null while it waits
  bool finished = false;
};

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
Scheduler::Scheduler(DeviceModel& model, const TokenMask& mask)
    : model_(model), mask_(std::min(mask.candidates(), model.vocabulary()), mask.suppressed()) {}

Scheduler::~Scheduler() = default;

void Scheduler::add(Submission submission) {
  waiting_.push_back(std::make_unique<Task>(std::move(submission), mask_, model_.limits().context));
}

void Scheduler::step() {
  drop_ended();
  admit();
  if (running_.empty()) return;
  const bool reply = has_rows(RowClass::Reply) && (reply_turns_ > 0 || !has_rows(RowClass::Prompt));
  run(reply ? RowClass::Reply : RowClass::Prompt);
}

bool Scheduler::prefill_step() {
  drop_ended();
  admit();
  if (!has_rows(RowClass::Prompt)) return false;
  run(RowClass::Prompt);
  return true;
}

void Scheduler::fail_all(const std::string& error) {
  for (const auto& task : running_) task->fail(error);
  for (const auto& task : waiting_) task->fail(error);
  drop_ended();
}

void Scheduler::drop_ended() {
  const auto over = [](const auto& task) { return task->over(); };
  std::erase_if(waiting_, over);
  if (std::erase_if(running_, over) > 0 && running_.empty()) audit();
}

void Scheduler::admit() {
  if (waiting_.empty()) return;
  const CachePool& pool = model_.pool();
  // Frames are set aside for the tokens that are known, and never for a reply that may not come.
  int spare = pool.frames.available();
  for (const auto& task : running_) {
    const Sequence& sequence = *task->sequence;
    spare -= sequence.position() + 1 == task->length()
                 ? sequence.frames_wanted(1)
                 : pool.layout.peak_frames(task->length()) - sequence.frames_held();
  }
  while (!waiting_.empty() && running() < model_.limits().sequences) {
    spare -= pool.layout.peak_frames(waiting_.front()->length());
    if (spare < 0) return;
    waiting_.front()->sequence = std::make_unique<Sequence>(model_.pool());
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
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
    if (share.rows > room - reserved) share.rows = align_down(room - reserved);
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

/// The plan has room for one whole context, so this ends at the latest when only the oldest task is left.
void Scheduler::share_within_pool(RowClass row_class) {
  while (true) {
    shares_.clear();
    row_class == RowClass::Prompt ? share_prompt_step() : share_reply_step();
    int wanted = 0;
    for (const auto& [task, rows] : shares_) wanted += task->sequence->frames_wanted(rows);
    if (wanted <= model_.pool().frames.available() || running() == 1) return;

    log_warning("The caches are full, so a request waits at {} tokens and will be read again",
                running_.back()->length());
    running_.back()->sequence.reset();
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
}

void Scheduler::audit() const {
  const FreeList& frames = model_.pool().frames;
  if (frames.available() != frames.size()) {
    log_error("Internal error: nothing runs, yet {} of {} cache frames are free", frames.available(),
              frames.size());
  }
}

}  // namespace bellows
