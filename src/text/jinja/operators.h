#pragma once

#include <string_view>

#include "text/jinja/value.h"

// Python's operators. Each throws Error where Python raises.
namespace bellows::jinja {

/// One of + - * / // % ** ~
Value compute(std::string_view op, const Value& left, const Value& right);
Value negate(const Value& value);

/// One of == != < <= > >= "in" "not in"
bool compare(std::string_view op, const Value& left, const Value& right);
bool is_less(const Value& left, const Value& right);

/// object[key], which is also object.key. Undefined if there is none.
Value get_item(const Value& object, const Value& key);

/// object[start:stop:step]; any of the three may be absent.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

/// What a loop visits: a list's items, a dict's keys, a string's characters, or nothing of an undefined
/// value.
Items iterate(const Value& value);

/// A dict's (key, value) tuples.
Items pairs_of(const Value& dict);

/// From key, value, key, value...
Value dict_of_alternating(const Items& items);

int64_t length_of(const Value& value);

}  // namespace bellows::jinja
