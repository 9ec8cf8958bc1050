#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "base/file_descriptor.h"

namespace bellows {

/// A file open for writing, from any thread. Every failure, a full disk included, is thrown as Error.
class OutputFile {
 public:
  /// Creates the file if need be. `flags` are further ones for open(), such as O_EXCL.
  explicit OutputFile(const std::filesystem::path& path, int flags = 0);

  /// A file on the disk of `folder` that disappears when nothing has it open or mapped.
  static OutputFile unnamed(const std::filesystem::path& folder);

  [[nodiscard]] int descriptor() const { return file_.get(); }
  void write(size_t offset, std::span<const std::byte> bytes) const;

 private:
  OutputFile(std::filesystem::path path, FileDescriptor file)
      : path_(std::move(path)), file_(std::move(file)) {}

  std::filesystem::path path_;
  FileDescriptor file_;
};

void make_folders(const std::filesystem::path& folder);

/// Throws Error, ending in `remedy`, unless the disk of `folder` has room for `bytes`.
void require_free_space(const std::filesystem::path& folder, size_t bytes, std::string_view remedy);

}  // namespace bellows
