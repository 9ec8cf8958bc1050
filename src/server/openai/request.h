#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/chat_service.h"

namespace bellows::openai {

enum class Endpoint : uint8_t { Chat, Completion };

/// What a request says about the form of its response.
struct Envelope {
  Endpoint endpoint = Endpoint::Chat;
  std::optional<std::string> id;  // random if absent
  std::string model;              // echoed, never checked
  bool stream = false;
  bool final_usage = false;
  bool running_usage = false;
  bool tools_active = false;
};

struct Request {
  Envelope envelope;
  ReplyOptions options;
  Prompt prompt;
};

/// Validates a body and builds its prompt. Throws Error, naming the field at fault.
Request read_request(Endpoint endpoint, std::string_view body, const ChatService& service);

}  // namespace bellows::openai
