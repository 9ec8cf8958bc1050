#include "server/reply.h"

#include <fmt/format.h>

#include <condition_variable>
#include <mutex>

#include "base/units.h"

namespace bellows {
namespace {

std::string_view describe_end(ReplyState state, ReplyEnd end) {
  if (state == ReplyState::Failed) return "failed";
  if (state != ReplyState::Complete) return "cancelled";
  return end == ReplyEnd::Length ? "cut at the token limit" : "complete";
}

}  // namespace

/// Where the engine's thread leaves tokens for the reader's.
struct Reply::Mailbox {
  void deliver(TokenEvent event) {
    {
      const std::scoped_lock lock(mutex);
      if (!event.tokens.empty()) {
        unread.cached_tokens = event.cached_tokens;
        last_seconds = since_submit.seconds();
        if (!first_seconds) {
          first_seconds = last_seconds;
        } else {
          later_tokens += event.tokens.size();
        }
      }
      unread.tokens.insert(unread.tokens.end(), event.tokens.begin(), event.tokens.end());
      unread.finish = event.finish;
      unread.error = std::move(event.error);
    }
    delivered.notify_one();
  }

  /// All the events since the last call, as one.
  std::optional<TokenEvent> take(const std::stop_token& cancel) {
    std::unique_lock lock(mutex);
    delivered.wait(lock, cancel, [this] { return !unread.tokens.empty() || unread.finish; });
    if (cancel.stop_requested()) return std::nullopt;
    return std::exchange(unread, {});
  }

  std::string describe_speed() {
    const std::scoped_lock lock(mutex);
    if (!first_seconds) return "";
    std::string text = fmt::format(", first token after {:.2f} s", *first_seconds);
    if (last_seconds > *first_seconds) {
      text += fmt::format(", {:.1f} tokens/s",
                          static_cast<double>(later_tokens) / (last_seconds - *first_seconds));
    }
    return text;
  }

  std::mutex mutex;
  std::condition_variable_any delivered;
  TokenEvent unread;
  Stopwatch since_submit;
  std::optional<double> first_seconds;
  double last_seconds = 0;
  size_t later_tokens = 0;  // than the first step's
};

Reply::Reply(TokenSource& source, GenerationRequest request, OutputParser parser, FilterOptions filter)
    : parser_(std::move(parser)),
      filter_(filter),
      prompt_tokens_(static_cast<int>(request.prompt.size())),
      mailbox_(std::make_shared<Mailbox>()) {
  if (request.max_tokens == 0) {
    mailbox_->deliver({.finish = FinishReason::Length});
    return;
  }
  ticket_ = source.submit(std::move(request),
                          [mailbox = mailbox_](TokenEvent event) { mailbox->deliver(std::move(event)); });
}

std::optional<std::vector<ChatEvent>> Reply::next(const std::stop_token& cancel) {
  if (state_ != ReplyState::Running) return std::nullopt;
  std::optional<TokenEvent> step = mailbox_->take(cancel);
  if (!step) {
    end(ReplyState::Cancelled);
    return std::nullopt;
  }

  if (!step->tokens.empty()) cached_tokens_ = step->cached_tokens;
  std::vector<ChatEvent> events;
  // One token at a time, so that the count at a stop does not depend on how many came together.
  for (const Token& token : step->tokens) {
    if (!stopped()) filter_.pass(parser_.feed({&token, 1}), events);
  }
  if (step->finish == FinishReason::Failed && !stopped()) {
    error_ = std::move(step->error);
    end(ReplyState::Failed);
    if (events.empty()) return std::nullopt;
  } else if (step->finish || stopped()) {
    end(ReplyState::Complete);
    filter_.pass(parser_.finish(), events);
    filter_.finish(events);
  }
  return events;
}

ReplySummary Reply::summary() const {
  ReplySummary summary = parser_.summary();
  if (filter_.closed()) summary.end = ReplyEnd::ToolCalls;
  return summary;
}

std::string Reply::describe() const {
  const ReplySummary so_far = summary();
  const std::string cached = cached_tokens_ > 0 ? fmt::format(" ({} cached)", cached_tokens_) : "";
  return fmt::format("{} prompt tokens{}, {} generated{}, {}{}{}", prompt_tokens_, cached, so_far.tokens,
                     mailbox_->describe_speed(), describe_end(state_, so_far.end), error_.empty() ? "" : ": ",
                     error_);
}

void Reply::end(ReplyState state) {
  state_ = state;
  ticket_.cancel();
}

}  // namespace bellows
