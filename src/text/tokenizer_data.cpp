#include "text/tokenizer_data.h"

#include <nlohmann/json.hpp>

#include <cctype>
#include <charconv>
#include <unordered_set>

#include "base/error.h"
#include "text/json_fields.h"

namespace bellows {
namespace {

constexpr int64_t kMaxTokens = 1 << 22;

constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse(std::string_view feature, std::string_view name) {
  fail("tokenizer.json has the {} {:?}, which is not supported; use a model with a byte-level BPE tokenizer",
       feature, name);
}

void require_well_formed(bool condition, std::string_view part) {
  require(condition, "tokenizer.json has a malformed {}; download it again", part);
}

std::string_view type_of(const Json& step) { return text_of(field(step, "type")); }

bool is_true(const Json& value) { return value.is_boolean() && value.get<bool>(); }
bool is_false(const Json& value) { return value.is_boolean() && !value.get<bool>(); }

Token token_id(const Json& id) {
  require_well_formed(id.is_number_unsigned() && id.get<uint64_t>() < kMaxTokens, "token id");
  return id.get<Token>();
}

/// The steps of a stage, which may be null, one step, or a Sequence that lists them under `key`.
std::vector<const Json*> steps_of(const Json& stage, std::string_view key) {
  if (stage.is_null()) return {};
  if (type_of(stage) != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& inner : field(stage, key)) {
    for (const Json* step : steps_of(inner, key)) steps.push_back(step);
  }
  return steps;
}

std::pair<std::string, std::string> read_merge(const Json& merge) {
  if (merge.is_array() && merge.size() == 2)
    return {std::string(text_of(merge[0])), std::string(text_of(merge[1]))};
  const std::string_view both = text_of(merge);
  const size_t space = both.find(' ');
  require_well_formed(space != std::string_view::npos, "merge");
  return {std::string(both.substr(0, space)), std::string(both.substr(space + 1))};
}

void read_model(const Json& model, TokenizerData& data) {
  if (!type_of(model).empty() && type_of(model) != "BPE") refuse("model", type_of(model));
  if (is_true(field(model, "byte_fallback"))) refuse("option", "byte_fallback");
  for (const std::string_view option : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_of(field(model, option)).empty()) refuse("option", option);
  }
  const Json& dropout = field(model, "dropout");
  if (dropout.is_number() && dropout.get<double>() != 0) refuse("option", "dropout");
  data.ignore_merges = is_true(field(model, "ignore_merges"));

  const Json& vocabulary = field(model, "vocab");
  require_well_formed(vocabulary.is_object() && !vocabulary.empty(), "vocabulary");
  for (const auto& [entry, value] : vocabulary.get_ref<const Json::object_t&>()) {
    const Token id = token_id(value);
    if (id >= std::ssize(data.vocabulary)) data.vocabulary.resize(id + 1);
    data.vocabulary[id] = entry;
  }
  const Json& merges = field(model, "merges");
  require_well_formed(merges.is_array(), "list of merges");
  data.merges.reserve(merges.size());
  for (const Json& merge : merges) data.merges.push_back(read_merge(merge));
}

std::string read_split_pattern(const Json& step) {
  const std::string_view behavior = text_of(field(step, "behavior"));
  if (behavior != "Isolated") refuse("Split behavior", behavior);
  const Json& pattern = field(step, "pattern");
  std::string regex(text_of(field(pattern, "Regex")));
  for (const char c : text_of(field(pattern, "String"))) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0) regex += '\\';
    regex += c;
  }
  require_well_formed(!regex.empty(), "Split pattern");
  return regex;
}

std::vector<std::string> read_pre_tokenizer(const Json& stage) {
  std::vector<std::string> patterns;
  bool is_byte_level = false;
  for (const Json* step : steps_of(stage, "pretokenizers")) {
    const std::string_view type = type_of(*step);
    if (is_byte_level) refuse("pre-tokenizer after ByteLevel", type);
    if (type == "Split") {
      patterns.push_back(read_split_pattern(*step));
    } else if (type == "Digits") {
      patterns.emplace_back(is_true(field(*step, "individual_digits")) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      if (is_true(field(*step, "add_prefix_space"))) refuse("option", "add_prefix_space");
      if (!is_false(field(*step, "use_regex"))) patterns.emplace_back(kByteLevelPattern);
      is_byte_level = true;
    } else {
      refuse("pre-tokenizer", type);
    }
  }
  require(is_byte_level,
          "tokenizer.json has no ByteLevel pre-tokenizer; use a model with a byte-level BPE tokenizer");
  return patterns;
}

std::vector<Token> read_leading_tokens(const Json& stage) {
  std::vector<Token> tokens;
  for (const Json* step : steps_of(stage, "processors")) {
    if (type_of(*step) == "ByteLevel") continue;  // it only adjusts offsets
    if (type_of(*step) != "TemplateProcessing") refuse("post-processor", type_of(*step));
    bool is_after_text = false;
    for (const Json& item : field(*step, "single")) {
      const std::string_view name = text_of(field(field(item, "SpecialToken"), "id"));
      if (name.empty()) {
        is_after_text = true;
        continue;
      }
      if (is_after_text) refuse("closing token", name);
      for (const Json& id : field(field(field(*step, "special_tokens"), name), "ids"))
        tokens.push_back(token_id(id));
    }
  }
  return tokens;
}

AddedToken read_added_token(Token id, const Json& entry) {
  return {.id = id,
          .text = std::string(text_of(field(entry, "content"))),
          .special = is_true(field(entry, "special")),
          .normalized = is_true(field(entry, "normalized")),
          .lstrip = is_true(field(entry, "lstrip")),
          .rstrip = is_true(field(entry, "rstrip")),
          .single_word = is_true(field(entry, "single_word"))};
}

std::vector<AddedToken> read_added_tokens(const Json& tokenizer, const Json& config) {
  std::vector<AddedToken> tokens;
  std::unordered_set<Token> ids;
  for (const Json& entry : field(tokenizer, "added_tokens")) {
    tokens.push_back(read_added_token(token_id(field(entry, "id")), entry));
    ids.insert(tokens.back().id);
  }
  // transformers also takes those that only the config lists.
  for (const auto& [key, entry] : field(config, "added_tokens_decoder").items()) {
    Token id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    require(id >= 0 && id < kMaxTokens,
            "tokenizer_config.json has an added token with the id {:?}; download it again", key);
    if (!ids.contains(id)) tokens.push_back(read_added_token(id, entry));
  }
  return tokens;
}

}  // namespace

TokenizerData read_tokenizer_data(const Json& tokenizer, const Json& config) {
  TokenizerData data;
  read_model(field(tokenizer, "model"), data);
  for (const Json* step : steps_of(field(tokenizer, "normalizer"), "normalizers")) {
    if (type_of(*step) != "NFC") refuse("normalizer", type_of(*step));
    data.nfc = true;
  }
  data.split_patterns = read_pre_tokenizer(field(tokenizer, "pre_tokenizer"));
  data.leading_tokens = read_leading_tokens(field(tokenizer, "post_processor"));
  for (const Json* step : steps_of(field(tokenizer, "decoder"), "decoders")) {
    if (type_of(*step) != "ByteLevel") refuse("decoder", type_of(*step));
  }
  data.added_tokens = read_added_tokens(tokenizer, config);

  // For this class transformers 5 disregards the file's own pattern, and so does Volundr's reference engine.
  // The two patterns differ on combining marks.
  const std::string_view tokenizer_class = text_of(field(config, "tokenizer_class"));
  if (tokenizer_class == "Qwen2Tokenizer" || tokenizer_class == "Qwen2TokenizerFast") {
    data.nfc = true;
    data.split_patterns = {std::string(kQwen2Pattern)};
  }
  return data;
}

}  // namespace bellows
