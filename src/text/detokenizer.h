#pragma once

#include <string>

#include "text/tokenizer.h"

namespace bellows {

/// Turns tokens into valid UTF-8 as they come, holding back a character until its last byte arrives.
class Detokenizer {
 public:
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens) {}

  [[nodiscard]] std::string feed(Token token);
  /// U+FFFD if a character is unfinished.
  [[nodiscard]] std::string flush();

 private:
  const Tokenizer& tokenizer_;
  bool skip_special_tokens_;
  std::string held_;
};

}  // namespace bellows
