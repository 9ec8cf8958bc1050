#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace bellows::test {

/// A path under tests/data, such as "pocket/model". A program that was moved finds that folder in its working
/// directory.
std::filesystem::path data_path(std::string_view relative);

/// A path under tests/data or else under BELLOWS_REFERENCE_DIR, which holds data that the project does not
/// ship.
std::optional<std::filesystem::path> reference_path(std::string_view relative);

/// A new empty folder, removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Writes a file in the folder and returns its path.
  std::filesystem::path write(std::string_view name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

}  // namespace bellows::test
