#pragma once

// Headers use this declaration; a source file that works on values includes <nlohmann/json.hpp> too.
#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <string>
#include <string_view>

namespace bellows {

/// Keeps key order, which reaches prompts through tool schemas.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;

/// Throws Error, naming `source`, if the text is not JSON or nests deeper than kMaxJsonDepth. Takes linear
/// time however many keys an object has. Of a repeated key the last value counts.
Json parse_json(std::string_view text, std::string_view source);

Json read_json_file(const std::filesystem::path& path);

/// parse_json keeps an integer beyond 64 bits (of up to 308 digits) as its text, so that it reaches a prompt
/// unchanged. To the JSON library such a value is binary, not a number.
bool is_big_integer(const Json& value);
std::string big_integer_text(const Json& value);

}  // namespace bellows
