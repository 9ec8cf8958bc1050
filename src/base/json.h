#pragma once

// Headers use this declaration; a source file that works on values includes <nlohmann/json.hpp> too.
#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <string_view>

namespace bellows {

/// Keeps key order, which reaches prompts through tool schemas.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;

/// Throws Error, naming `source`, if the text is not JSON or nests deeper than kMaxJsonDepth. Takes linear
/// time however many keys an object has. Of a repeated key the last value counts.
Json parse_json(std::string_view text, std::string_view source);

Json read_json_file(const std::filesystem::path& path);

}  // namespace bellows
