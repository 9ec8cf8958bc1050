#pragma once

#include <optional>

#include "engine/token_source.h"
#include "server/reply.h"
#include "text/text_model.h"

namespace bellows {

/// Everything about a reply but its prompt, whichever API asked for it.
struct ReplyOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;  // cut to what the context leaves; if absent, the service's default
  int min_tokens = 0;
  bool ignore_eos = false;  // otherwise the model's stop tokens join those of `output`
  bool names_session = false;
  OutputOptions output;
  FilterOptions filter;
};

/// Turns prompts into replies, for every API dialect and for the terminal. Safe from any thread.
class ChatService {
 public:
  /// A `default_max_tokens` of 0 means up to the context's end.
  ChatService(const TextModel& text, TokenSource& source, int default_max_tokens)
      : text_(text), source_(source), default_max_tokens_(default_max_tokens) {}

  [[nodiscard]] const TextModel& text() const { return text_; }
  [[nodiscard]] const TokenSource& source() const { return source_; }

  /// The sampling that the checkpoint recommends.
  [[nodiscard]] SamplingOptions default_sampling() const;

  /// Throws ApiError if the model's template refuses the chat.
  [[nodiscard]] Prompt chat_prompt(const ChatRequest& request) const;

  /// Throws Error, before any work is done, if the reply cannot be made.
  [[nodiscard]] Reply start(Prompt prompt, ReplyOptions options) const;

  /// Throws ApiError once the device is lost.
  void require_healthy() const;

 private:
  const TextModel& text_;
  TokenSource& source_;
  int default_max_tokens_;
};

}  // namespace bellows
