#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace bellows::jinja {

/// Python's str(), except that an undefined value prints nothing.
MarkedText to_text(const Value& value);

/// The options of Python's json.dumps, with the defaults that transformers gives them.
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
  bool ensure_ascii = false;
};

MarkedText to_json(const Value& value, const JsonStyle& style = {});

/// What stands between the quotation marks of a JSON string. Characters beyond ASCII are kept.
std::string escape_json(std::string_view text);

}  // namespace bellows::jinja
