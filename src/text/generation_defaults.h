#pragma once

#include <optional>
#include <vector>

#include "base/numeric.h"
#include "text/model_files.h"

namespace bellows {

/// How a checkpoint asks to be sampled.
struct GenerationDefaults {
  std::vector<Token> stop_tokens;
  std::vector<Token> suppressed_tokens;  // sorted; never to be sampled
  float temperature = 1;
  int top_k = 0;  // 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;

  /// From generation_config.json and config.json, either of which may be absent. Given the size of the
  /// tokenizer, it also suppresses the output rows that have no token.
  static GenerationDefaults load(const ModelFiles& files, std::optional<int> tokenizer_size = {});
};

}  // namespace bellows
