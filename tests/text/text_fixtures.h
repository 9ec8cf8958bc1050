#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "text/text_model.h"

namespace bellows::test {

const TextModel& pocket_text();

/// The pocket model with some of its files replaced. An empty file counts as absent.
TextModel pocket_text_with(const std::map<std::string, std::string>& replaced);

/// The pocket model with Qwen's names for its control tokens.
TextModel qwen_text(const std::string& chat_template);

std::string pocket_file(std::string_view name);

std::string replace_all(std::string text, std::string_view old_text, std::string_view new_text);

/// The message of the Error that `action` throws; "" if it throws none.
std::string error_of(const std::function<void()>& action);

}  // namespace bellows::test

#define EXPECT_ERROR(expression, part)            \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, part, \
                      bellows::test::error_of([&] { static_cast<void>(expression); }))
