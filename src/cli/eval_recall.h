#pragma once

// Needle recall by length and depth, through the service that answers chats.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/eval.h"
#include "cli/eval_haystack.h"

namespace bellows {

struct Answer {
  Needle needle;
  int prompt_tokens = 0;
  std::string reply;

  [[nodiscard]] bool right() const { return needle.recalled_by(reply); }
};

struct Recall {
  int length = 0;  // that a prompt and its reply fit in
  std::vector<Answer> answers;
  double seconds = 0;
};

/// Tells `report` of each length as it ends. The options' lengths and depths rise.
void measure_recall(const EvalOptions& options, const std::optional<std::string>& filler_text,
                    const std::function<void(Recall)>& report);

}  // namespace bellows
