#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/token_source.h"
#include "server/event_filter.h"
#include "text/output_parser.h"

namespace bellows {

enum class ReplyState : uint8_t { Running, Complete, Cancelled, Failed };

/// A reply that the engine is making, read by one thread. Destroying it cancels the work.
class Reply {
 public:
  /// Submits the request, unless it asks for no tokens.
  Reply(TokenSource& source, GenerationRequest request, OutputParser parser, FilterOptions filter);

  /// Waits for more tokens and returns what they add, which may be nothing yet. Empty once the reply is no
  /// longer Running; `cancel` brings that about at once.
  std::optional<std::vector<ChatEvent>> next(const std::stop_token& cancel);

  [[nodiscard]] ReplyState state() const { return state_; }
  /// Why it Failed.
  [[nodiscard]] const std::string& error() const { return error_; }
  [[nodiscard]] int prompt_tokens() const { return prompt_tokens_; }
  /// Those of the prompt that were not read again. Known from the first token on.
  [[nodiscard]] int cached_tokens() const { return cached_tokens_; }
  /// So far; `end` has a meaning only once the reply is Complete.
  [[nodiscard]] ReplySummary summary() const;
  /// Its size, speed and end in one line, without any of its text.
  [[nodiscard]] std::string describe() const;

 private:
  struct Mailbox;

  [[nodiscard]] bool stopped() const { return parser_.stopped() || filter_.closed(); }
  void end(ReplyState state);

  OutputParser parser_;
  EventFilter filter_;
  int prompt_tokens_;
  int cached_tokens_ = 0;
  std::shared_ptr<Mailbox> mailbox_;
  Ticket ticket_;
  ReplyState state_ = ReplyState::Running;
  std::string error_;
};

}  // namespace bellows
