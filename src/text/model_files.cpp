#include "text/model_files.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/mapped_file.h"

namespace bellows {

ModelFiles files_in(std::filesystem::path folder) {
  return [folder = std::move(folder)](std::string_view file) -> std::optional<std::string> {
    if (!std::filesystem::exists(folder / file)) return std::nullopt;
    return std::string(MappedFile(folder / file).text());
  };
}

Json read_optional_json(const ModelFiles& files, std::string_view file) {
  const auto text = files(file);
  try {
    return text ? parse_json(*text, file) : Json();
  } catch (const Error& error) {
    fail("the model's {}; download it again", error.what());
  }
}

}  // namespace bellows
