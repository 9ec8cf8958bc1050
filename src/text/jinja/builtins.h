#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

// Each throws Error for arguments that it cannot use, and the first two for a name that they do not know.
namespace bellows::jinja {

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

/// Nothing if a value of this kind has no such method.
std::optional<Value> call_method(std::string_view name, const Value& self, const Arguments& arguments);

/// Undefined if there is no such function.
Value global_function(std::string_view name);

/// What dict(...) and namespace(...) are made of.
Entries entries_of(const Arguments& arguments);

}  // namespace bellows::jinja
