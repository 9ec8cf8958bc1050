#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace bellows {

/// Gives the contents of a checkpoint's small file, such as "tokenizer.json", if there is one.
using ModelFiles = std::function<std::optional<std::string>(std::string_view file)>;

ModelFiles files_in(std::filesystem::path folder);

/// Null if there is no such file.
Json read_optional_json(const ModelFiles& files, std::string_view file);

}  // namespace bellows
