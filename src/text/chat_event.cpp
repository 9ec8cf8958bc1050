#include "text/chat_event.h"

namespace bellows {

void add_event(std::vector<ChatEvent>& events, ChatEvent event) {
  if (event.text.empty()) return;
  if (!events.empty() && events.back().kind == event.kind && event.kind != ChatEvent::Kind::CallStart) {
    events.back().text += event.text;
  } else {
    events.push_back(std::move(event));
  }
}

void collect(std::span<const ChatEvent> events, ChatMessage& reply) {
  reply.role = Role::Assistant;
  for (const ChatEvent& event : events) {
    switch (event.kind) {
      case ChatEvent::Kind::Reasoning:
        reply.reasoning += event.text;
        break;
      case ChatEvent::Kind::Content:
        reply.content += event.text;
        break;
      case ChatEvent::Kind::CallStart:
        reply.calls.push_back({.name = event.text});
        break;
      case ChatEvent::Kind::Arguments:
        reply.calls.at(event.call).arguments += event.text;
        break;
    }
  }
}

}  // namespace bellows
