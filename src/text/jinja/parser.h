#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/syntax.h"

namespace bellows::jinja {

/// Throws TemplateError.
Program parse(std::string_view source);

/// Reads a Python literal: strings, numbers, True, False, None, and lists, tuples and dicts of those.
std::optional<Value> parse_literal(std::string_view text);

}  // namespace bellows::jinja
