#include "text_fixtures.h"

#include "base/error.h"
#include "base/mapped_file.h"
#include "support/test_data.h"

namespace bellows::test {

const TextModel& pocket_text() {
  static const TextModel kModel = TextModel::load(data_path("pocket/model"));
  return kModel;
}

TextModel pocket_text_with(const std::map<std::string, std::string>& replaced) {
  return TextModel::load([&](std::string_view file) -> std::optional<std::string> {
    const auto found = replaced.find(std::string(file));
    if (found == replaced.end()) return pocket_file(file);
    return found->second.empty() ? std::nullopt : std::optional(found->second);
  });
}

TextModel qwen_text(const std::string& chat_template) {
  std::string tokenizer = pocket_file("tokenizer.json");
  for (const auto& [volundr, qwen] : {std::pair{"<|agens_start|>", "<|im_start|>"},
                                      {"<|agens_end|>", "<|im_end|>"},
                                      {"<|think|>", "<think>"},
                                      {"<|/think|>", "</think>"},
                                      {"<|call|>", "<tool_call>"},
                                      {"<|/call|>", "</tool_call>"}}) {
    tokenizer = replace_all(tokenizer, volundr, qwen);
  }
  return pocket_text_with({{"tokenizer.json", tokenizer}, {"chat_template.jinja", chat_template}});
}

std::string pocket_file(std::string_view name) {
  return std::string(MappedFile(data_path("pocket/model") / name).text());
}

std::string replace_all(std::string text, std::string_view old_text, std::string_view new_text) {
  for (size_t at = text.find(old_text); at != std::string::npos;
       at = text.find(old_text, at + new_text.size())) {
    text.replace(at, old_text.size(), new_text);
  }
  return text;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

}  // namespace bellows::test
