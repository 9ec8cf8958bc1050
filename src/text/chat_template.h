#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat_request.h"
#include "text/jinja/template.h"
#include "text/jinja/value.h"

namespace bellows {

/// A checkpoint's chat template, and the reshaping of a request into what such templates accept.
class ChatTemplate {
 public:
  /// How a tool's result is wrapped; empty if the model has no such markers.
  struct ResultMarkers {
    std::string open;
    std::string close;
  };

  /// `special_tokens` are variables such as bos_token. Throws jinja::TemplateError.
  ChatTemplate(std::string_view source, jinja::Variables special_tokens, ResultMarkers result_markers);

  struct Rendered {
    MarkedText text;        // ends with the opening of the assistant's turn
    std::string continued;  // what the assistant is to go on from; usually empty
  };

  /// `tools` are those of the request that are on offer.
  [[nodiscard]] Rendered render(const ChatRequest& request, std::span<const Tool> tools) const;

 private:
  [[nodiscard]] MarkedText run(std::span<const ChatMessage> messages, jinja::Variables variables) const;
  [[nodiscard]] bool renders_later_system_message() const;
  [[nodiscard]] std::vector<ChatMessage> place_system_messages(std::span<const ChatMessage> messages) const;
  [[nodiscard]] jinja::Variables options_of(const ChatRequest& request) const;
  [[nodiscard]] jinja::Value message_value(const ChatMessage& message) const;
  [[nodiscard]] jinja::Value user_content(const std::string& content) const;

  jinja::Template template_;
  jinja::Variables special_tokens_;
  ResultMarkers result_markers_;
  bool knows_xhigh_;  // then its efforts are low, medium and xhigh
  bool allows_later_system_;
};

}  // namespace bellows
