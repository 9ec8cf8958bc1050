#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace bellows {

class Tokenizer;

enum class CallSyntax : uint8_t {
  None,
  Tags,        // <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument
  JsonObject,  // {"name": NAME, "arguments": {...}}
};

struct MarkerPair {
  Token open;
  Token close;
};

/// The control tokens with which a model structures a chat.
struct ChatFormat {
  std::optional<Token> turn_start;
  std::optional<MarkerPair> reasoning;
  std::optional<MarkerPair> call;
  std::optional<MarkerPair> result;
  CallSyntax call_syntax = CallSyntax::None;

  /// The tokens tell the family. Qwen3 and Qwen3.5 share theirs, so the template tells the call syntax.
  static ChatFormat detect(const Tokenizer& tokenizer, std::string_view template_source);

  /// All of the tokens above.
  [[nodiscard]] std::vector<Token> markers() const;
};

}  // namespace bellows
