#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub/model_id.h"
#include "checkpoint/output_file.h"

namespace bellows::hub {

/// One repository's part of the cache, laid out as huggingface_hub does, so that each finds the other's
/// files:
///
///   models--org--name/blobs/CHECKSUM           a file's contents
///   models--org--name/snapshots/COMMIT/NAME    a link to a blob
///   models--org--name/refs/REVISION            the commit that a branch or tag last was
///   .locks/models--org--name/CHECKSUM.lock     held while that blob is downloaded
class Cache {
 public:
  Cache(const std::filesystem::path& root, const ModelId& id);

  [[nodiscard]] std::filesystem::path blobs() const { return folder_ / "blobs"; }
  [[nodiscard]] std::filesystem::path partial_blob(const std::string& checksum) const;
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;

  /// Nothing, if the revision was never downloaded.
  [[nodiscard]] std::optional<std::string> read_commit() const;
  void write_commit(const std::string& commit) const;

  /// Waits until no other process holds the blob's lock. Closing the result lets go of it.
  [[nodiscard]] OutputFile lock(const std::string& checksum) const;

  /// Puts a blob into a snapshot.
  void link(const std::string& checksum, const std::string& commit, const std::string& name) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
  std::string revision_;
};

/// Nothing, unless the path is, or links to, a regular file.
std::optional<size_t> size_on_disk(const std::filesystem::path& path);

void move_file(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace bellows::hub
