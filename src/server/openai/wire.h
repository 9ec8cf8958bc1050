#pragma once

// Every JSON text that this dialect sends.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "server/api_error.h"
#include "server/openai/request.h"

namespace bellows::openai {

inline constexpr std::string_view kStreamEnd = "[DONE]";

/// Writes one reply, whole or as chunks, as it stands at each call.
class ReplyWriter {
 public:
  ReplyWriter(Envelope envelope, const Reply& reply);

  [[nodiscard]] std::string whole(const ChatMessage& message) const;

  /// The first call also gives the chunk that opens a chat.
  std::vector<std::string> chunks(const std::vector<ChatEvent>& events);
  /// The finish reason, and the usage if the client asked for it.
  [[nodiscard]] std::vector<std::string> last_chunks() const;

 private:
  [[nodiscard]] bool is_chat() const { return envelope_.endpoint == Endpoint::Chat; }
  [[nodiscard]] Json head() const;
  [[nodiscard]] Json usage() const;
  /// The head, and one choice that holds `payload`.
  [[nodiscard]] Json frame(Json payload, bool is_last) const;
  [[nodiscard]] std::string chunk(const ChatEvent& event) const;

  Envelope envelope_;
  const Reply& reply_;
  std::string id_;
  int64_t created_;
  bool opened_ = false;
};

struct ModelCard {
  std::string name;
  int context = 0;
  int64_t created = 0;  // seconds since 1970
};

std::string model_json(const ModelCard& card);
std::string model_list_json(const ModelCard& card);

/// Has SGLang's flat fields, and OpenAI's nested object too.
std::string error_json(const Fault& fault, std::string_view message);
/// For a failure in a stream that has begun.
std::string error_event(const Fault& fault, std::string_view message);

}  // namespace bellows::openai
