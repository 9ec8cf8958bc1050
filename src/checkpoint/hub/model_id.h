#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace bellows::hub {

/// Both parts are safe in a path and in a URL, though the revision may hold slashes.
struct ModelId {
  std::string repository;  // org/name
  std::string revision;    // a branch, a tag or a commit

  /// Nothing, unless `text` is org/name or org/name@revision.
  static std::optional<ModelId> parse(std::string_view text);
};

}  // namespace bellows::hub
