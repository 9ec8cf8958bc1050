#include "checkpoint/hub/model_id.h"

#include <algorithm>

namespace bellows::hub {
namespace {

constexpr size_t kMaxNameLength = 96;

bool is_name(std::string_view name) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= kMaxNameLength && name.front() != '.' && name.front() != '-' &&
         std::ranges::all_of(name, allowed);
}

bool is_path_of_names(std::string_view path) {
  for (size_t slash = path.find('/'); slash != std::string_view::npos; slash = path.find('/')) {
    if (!is_name(path.substr(0, slash))) return false;
    path.remove_prefix(slash + 1);
  }
  return is_name(path);
}

}  // namespace

std::optional<ModelId> ModelId::parse(std::string_view text) {
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  // The cache writes the slash as "--", so the hub forbids that in a name.
  if (std::ranges::count(repository, '/') != 1 || !is_path_of_names(repository) ||
      repository.find("--") != std::string_view::npos || !is_path_of_names(revision)) {
    return std::nullopt;
  }
  return ModelId{std::string(repository), std::string(revision)};
}

}  // namespace bellows::hub
