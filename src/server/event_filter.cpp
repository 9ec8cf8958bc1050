#include "server/event_filter.h"

namespace bellows {

using Kind = ChatEvent::Kind;

void EventFilter::pass(std::vector<ChatEvent> events, std::vector<ChatEvent>& out) {
  for (ChatEvent& event : events) {
    closed_ = closed_ || (options_.single_call && event.kind == Kind::CallStart && event.call > 0);
    if (closed_) return;
    if (event.kind == Kind::Reasoning) {
      reasoning_ += event.text;
      if (!options_.whole_reasoning) release_reasoning(out);
    } else {
      answered_ = true;
      release_reasoning(out);
      add_event(out, std::move(event));
    }
  }
}

void EventFilter::finish(std::vector<ChatEvent>& out) {
  release_reasoning(out);
  if (options_.reasoning_if_silent && !answered_ && !reasoning_.empty()) {
    add_event(out, {.kind = Kind::Content, .text = reasoning_});
  }
}

void EventFilter::release_reasoning(std::vector<ChatEvent>& out) {
  if (released_ == reasoning_.size()) return;
  add_event(out, {.kind = Kind::Reasoning, .text = reasoning_.substr(released_)});
  released_ = reasoning_.size();
}

}  // namespace bellows
