#pragma once

#include <string>
#include <string_view>

#include "server/chat_service.h"
#include "server/http.h"

namespace bellows {

/// All routes of the server. `service` must outlive the handler.
HttpHandler make_api(const ChatService& service, std::string model_name);

/// The API's error response, as an HttpRefusal.
HttpResponse api_refusal(int status, std::string_view message);

}  // namespace bellows
