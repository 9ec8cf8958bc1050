#include "arch/synthetic/tokenizer.h"

#include <fmt/format.h>

#include <array>
#include <iterator>
#include <string_view>
#include <vector>

namespace bellows::synthetic {
namespace {

struct ControlToken {
  int offset;  // from the first control token
  std::string_view name;
  bool special;  // hidden when text is decoded
};

constexpr std::array<ControlToken, 13> kNamedTokens = {{
    {0, "endoftext", true},
    {1, "agens_start", true},
    {2, "agens_end", true},
    {9, "vision_start", true},
    {10, "vision_end", true},
    {12, "image_pad", true},
    {13, "video_pad", true},
    {14, "call", false},
    {15, "/call", false},
    {22, "result", false},
    {23, "/result", false},
    {24, "think", false},
    {25, "/think", false},
}};

constexpr std::string_view kPipeline = R"json("version": "1.0", "truncation": null, "padding": null,
"normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
  {"type": "Split", "behavior": "Isolated", "invert": false, "pattern": {"Regex":
   "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
  {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}]},
"post_processor": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
"decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})json";

/// The characters that stand for bytes, as JSON escapes: the printable bytes are themselves and come first,
/// and the other 68 are U+0100 onwards.
std::vector<std::string> byte_tokens() {
  constexpr int kSoftHyphen = 0xad;
  std::vector<std::string> tokens;
  for (int code = '!'; tokens.size() < kMinOrdinaryTokens; ++code) {
    if (code <= '~' || (code > 0xa0 && code != kSoftHyphen)) tokens.push_back(fmt::format("\\u{:04x}", code));
  }
  return tokens;
}

class Vocabulary {
 public:
  explicit Vocabulary(size_t size) : size_(size), tokens_(byte_tokens()) {}

  /// Adds every left + right while there is room, and returns those added.
  std::vector<std::string> merge(const std::vector<std::string>& lefts,
                                 const std::vector<std::string>& rights) {
    const auto first = static_cast<ptrdiff_t>(tokens_.size());
    for (const std::string& left : lefts) {
      for (size_t i = 0; i < rights.size() && tokens_.size() < size_; ++i) {
        tokens_.push_back(left + rights[i]);
        merges_.push_back(fmt::format(R"(["{}","{}"])", left, rights[i]));
      }
    }
    return {tokens_.begin() + first, tokens_.end()};
  }

  [[nodiscard]] std::string json() const {
    std::string text = R"({"type": "BPE", "vocab": {)";
    for (size_t id = 0; id < tokens_.size(); ++id) {
      fmt::format_to(std::back_inserter(text), R"({}"{}":{})", id == 0 ? "" : ",", tokens_[id], id);
    }
    text += R"(}, "merges": [)";
    for (size_t i = 0; i < merges_.size(); ++i) text.append(i == 0 ? "" : ",").append(merges_[i]);
    return text + "]}";
  }

 private:
  size_t size_;
  std::vector<std::string> tokens_;
  std::vector<std::string> merges_;
};

std::string model_json(int ordinary_tokens) {
  std::vector<std::string> letters;
  for (char letter = 'a'; letter <= 'z'; ++letter) letters.emplace_back(1, letter);
  Vocabulary vocabulary(ordinary_tokens);
  const auto openings = vocabulary.merge({"\\u0120"}, letters);  // a space and a letter
  const auto pairs = vocabulary.merge(letters, letters);
  vocabulary.merge(openings, letters);
  vocabulary.merge(pairs, letters);
  vocabulary.merge(openings, pairs);
  vocabulary.merge(pairs, pairs);
  return vocabulary.json();
}

std::string control_token_json(int first_id, int offset) {
  const std::string reserved = fmt::format("reserved_{}", offset);
  ControlToken token{offset, reserved, true};
  for (const ControlToken& named : kNamedTokens) {
    if (named.offset == offset) token = named;
  }
  return fmt::format(R"({{"id": {}, "content": "<|{}|>", "special": {}, )"
                     R"("single_word": false, "lstrip": false, "rstrip": false, "normalized": false}})",
                     first_id + offset, token.name, token.special);
}

}  // namespace

std::string tokenizer_json(int ordinary_tokens) {
  std::string added;
  for (int offset = 0; offset < kControlTokens; ++offset) {
    added.append(offset == 0 ? "" : ",\n").append(control_token_json(ordinary_tokens, offset));
  }
  return fmt::format("{{{},\n\"added_tokens\": [\n{}],\n\"model\": {}}}\n", kPipeline, added,
                     model_json(ordinary_tokens));
}

std::string tokenizer_config_json(int context) {
  return fmt::format(R"({{
  "tokenizer_class": "Qwen2Tokenizer",
  "add_bos_token": false,
  "add_prefix_space": false,
  "bos_token": null,
  "eos_token": "<|agens_end|>",
  "pad_token": "<|endoftext|>",
  "unk_token": null,
  "model_max_length": {}
}}
)",
                     context);
}

}  // namespace bellows::synthetic
