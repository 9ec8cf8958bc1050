#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/chat_request.h"

namespace bellows {

/// A piece of a reply. Its text is valid UTF-8 and never empty.
struct ChatEvent {
  enum class Kind : uint8_t {
    Reasoning,
    Content,
    CallStart,  // the text is the tool's name
    Arguments,  // the pieces of one call add up to a JSON object
  };

  Kind kind;
  std::string text;
  int call = 0;  // counts from 0; for CallStart and Arguments
};

/// Adds `event` to `events`, as part of the last one if it continues that. An empty one is dropped.
void add_event(std::vector<ChatEvent>& events, ChatEvent event);

/// Adds `events` to an assistant's message. A whole reply is its stream, collected.
void collect(std::span<const ChatEvent> events, ChatMessage& reply);

}  // namespace bellows
