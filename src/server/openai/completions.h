#pragma once

#include <string>
#include <string_view>

#include "server/http.h"
#include "server/openai/request.h"

namespace bellows::openai {

/// Answers a chat or text completion, and returns a note for the log. Throws Error only before it has sent
/// anything.
std::string complete(Endpoint endpoint, std::string_view body, std::string_view session_id,
                     const ChatService& service, HttpExchange& exchange);

}  // namespace bellows::openai
