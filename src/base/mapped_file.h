#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace bellows {

/// A whole file, mapped read-only.
class MappedFile {
 public:
  /// Throws Error if the path is not a readable regular file.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::span<const std::byte> bytes() const { return {static_cast<std::byte*>(data_), size_}; }
  [[nodiscard]] std::string_view text() const { return {static_cast<char*>(data_), size_}; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace bellows
