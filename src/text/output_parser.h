#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/chat_event.h"
#include "text/text_model.h"

namespace bellows {

struct OutputOptions {
  std::vector<Token> stop_tokens;  // the same that the engine was given
  std::vector<std::string>
      stop_strings;                 // looked for in the answer, not in reasoning or calls; "" is ignored
  bool keep_stop = false;           // leaves the stop string or token in the text
  bool skip_special_tokens = true;  // has no effect while tools are on offer
  bool separate_reasoning = true;   // otherwise reasoning and its markers come as content
};

enum class ReplyEnd : uint8_t { Length, Stop, ToolCalls };

struct ReplySummary {
  ReplyEnd end = ReplyEnd::Length;  // until a stop is met
  std::optional<Token> stop_token;
  std::optional<std::string> stop_string;
  int tokens = 0;            // up to and including the one that stopped the reply
  int reasoning_tokens = 0;  // of those, up to and including the one that closed the reasoning
};

/// Turns the tokens of one reply, chat or raw, into events. How the tokens are split over calls makes no
/// difference to what the events add up to.
class OutputParser {
 public:
  /// `model` must outlive the parser. The prompt's tokens are not used, so they may have been moved away.
  OutputParser(const TextModel& model, const Prompt& prompt, OutputOptions options);
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;
  ~OutputParser();

  /// Takes every token that the engine made, the stop token included. Ignores whatever follows a stop.
  [[nodiscard]] std::vector<ChatEvent> feed(std::span<const Token> tokens);

  /// Ends the reply, however it ended: releases the text that was held back and closes an open call.
  [[nodiscard]] std::vector<ChatEvent> finish();

  /// Whether a stop was met. After a stop string, it is the caller who must stop the engine.
  [[nodiscard]] bool stopped() const { return summary().end != ReplyEnd::Length; }
  [[nodiscard]] const ReplySummary& summary() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bellows
