#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace bellows {

/// Replaces loose type names ("str", "int32", "VARCHAR(20)") with JSON Schema's, at any depth.
void standardize_types(Json& schema);

struct ParameterType {
  enum class Kind : uint8_t { String, Integer, Number, Boolean, Structure };

  Kind kind = Kind::String;
  bool is_nullable = true;
};

/// Whether a tool's schema names `key`, or names no parameter at all.
bool allows_parameter(const Json& parameters, std::string_view key);

ParameterType parameter_type(const Json& parameters, std::string_view key);

/// The JSON for a value that the model wrote as bare text. Text that does not fit the type becomes a string.
/// An empty value of another type than string has none.
std::optional<std::string> argument_json(std::string_view text, ParameterType type);

}  // namespace bellows
