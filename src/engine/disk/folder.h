#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file_descriptor.h"

namespace bellows::disk {

/// A failure that says nothing about the file: descriptors or memory ran out.
class Shortage : public Error {
 public:
  using Error::Error;
};

/// An open regular file. Any thread may use it, and every failure is thrown as Error.
class File {
 public:
  explicit File(FileDescriptor descriptor) : descriptor_(std::move(descriptor)) {}

  [[nodiscard]] size_t size() const;
  void read(size_t offset, std::span<std::byte> out) const;
  void write(size_t offset, std::span<const std::byte> bytes) const;
  /// Waits until it is on the disk, and takes it out of the page cache, which the weights need more.
  void flush() const;

 private:
  FileDescriptor descriptor_;
};

/// A folder that only its owner can read, and in which no symbolic link is followed.
class Folder {
 public:
  struct Entry {
    std::string name;
    size_t bytes = 0;
    int64_t time = 0;  // of modification, in nanoseconds since 1970
  };

  /// Opens `parent`/`name`, making both if need be. Throws Error if it is a link or somebody else's.
  Folder(const std::filesystem::path& parent, const std::string& name);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Whether this object now has the folder to itself, which lasts for its life.
  [[nodiscard]] bool try_lock() const;

  /// The regular files.
  [[nodiscard]] std::vector<Entry> list() const;
  [[nodiscard]] File open(const std::string& name) const;
  /// The name must be free.
  [[nodiscard]] File create(const std::string& name) const;
  /// Returns once the new name is on the disk.
  void rename(const std::string& from, const std::string& to) const;

  // These two do what they can and never throw.
  void remove(const std::string& name) const;
  void set_time(const std::string& name, int64_t time) const;

 private:
  std::filesystem::path path_;
  FileDescriptor descriptor_;
};

}  // namespace bellows::disk
