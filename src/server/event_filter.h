#pragma once

#include <string>
#include <vector>

#include "text/chat_event.h"

namespace bellows {

struct FilterOptions {
  bool whole_reasoning = false;  // reasoning comes in one piece, once it has ended
  bool reasoning_if_silent =
      false;                 // a reply with neither content nor calls repeats its reasoning as content
  bool single_call = false;  // the reply ends where a second call would begin
};

/// Shapes the events of one reply as the client asked.
class EventFilter {
 public:
  explicit EventFilter(FilterOptions options) : options_(options) {}

  /// Adds to `out` what may be shown now.
  void pass(std::vector<ChatEvent> events, std::vector<ChatEvent>& out);
  void finish(std::vector<ChatEvent>& out);

  /// Whether a second call was refused. Nothing passes after that.
  [[nodiscard]] bool closed() const { return closed_; }

 private:
  void release_reasoning(std::vector<ChatEvent>& out);

  FilterOptions options_;
  std::string reasoning_;
  size_t released_ = 0;  // bytes of reasoning_
  bool answered_ = false;
  bool closed_ = false;
};

}  // namespace bellows
