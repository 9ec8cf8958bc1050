#include "text/chat_format.h"

#include <array>

#include "text/tokenizer.h"

namespace bellows {
namespace {

using SpelledPair = std::array<std::string_view, 2>;

struct Family {
  std::string_view turn_start;
  SpelledPair reasoning;
  SpelledPair call;
  SpelledPair result;
};

/// A model belongs to the first family whose turn token it has, and may lack any of the pairs.
constexpr std::array kFamilies{
    // Volundr
    Family{"<|agens_start|>",
           {"<|think|>", "<|/think|>"},
           {"<|call|>", "<|/call|>"},
           {"<|result|>", "<|/result|>"}},
    // Qwen, SmolLM
    Family{"<|im_start|>",
           {"<think>", "</think>"},
           {"<tool_call>", "</tool_call>"},
           {"<tool_response>", "</tool_response>"}},
    // Llama 3
    Family{"<|start_header_id|>"},
};

std::optional<MarkerPair> find_pair(const Tokenizer& tokenizer, const SpelledPair& spelling) {
  const auto open = tokenizer.find_added(spelling[0]);
  const auto close = tokenizer.find_added(spelling[1]);
  if (!open || !close) return std::nullopt;
  return MarkerPair{*open, *close};
}

}  // namespace

ChatFormat ChatFormat::detect(const Tokenizer& tokenizer, std::string_view template_source) {
  for (const Family& family : kFamilies) {
    const auto turn_start = tokenizer.find_added(family.turn_start);
    if (!turn_start) continue;
    ChatFormat format{.turn_start = turn_start,
                      .reasoning = find_pair(tokenizer, family.reasoning),
                      .call = find_pair(tokenizer, family.call),
                      .result = find_pair(tokenizer, family.result)};
    if (format.call) {
      const bool writes_tags = template_source.find("<function=") != std::string_view::npos;
      format.call_syntax = writes_tags ? CallSyntax::Tags : CallSyntax::JsonObject;
    }
    return format;
  }
  return {};
}

std::vector<Token> ChatFormat::markers() const {
  std::vector<Token> tokens;
  if (turn_start) tokens.push_back(*turn_start);
  for (const auto& pair : {reasoning, call, result}) {
    if (pair) tokens.insert(tokens.end(), {pair->open, pair->close});
  }
  return tokens;
}

}  // namespace bellows
