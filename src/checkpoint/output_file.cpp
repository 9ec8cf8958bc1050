#include "checkpoint/output_file.h"

#include <fcntl.h>

#include <cstdlib>

#include "base/error.h"
#include "base/units.h"

namespace bellows {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path, int flags)
    : path_(path), file_(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666)) {
  if (!file_.valid())
    fail("cannot create {}: {}; use a folder that you may write to", path.string(), errno_message());
}

OutputFile OutputFile::unnamed(const fs::path& folder) {
  std::string path = (folder / "bellows-XXXXXX").string();
  FileDescriptor file(::mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) {
    fail("cannot create a temporary file in {}: {}; set TMPDIR to another folder", folder.string(),
         errno_message());
  }
  ::unlink(path.c_str());
  return {fs::path(path), std::move(file)};
}

void OutputFile::write(size_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) {
      fail("cannot write {}: {}; free some space or use another disk", path_.string(), errno_message());
    }
    offset += written;
    bytes = bytes.subspan(written);
  }
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create the folder {}: {}; use a folder that you may write to", folder.string(),
          error.message());
}

void require_free_space(const fs::path& folder, size_t bytes, std::string_view remedy) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  // Some network file systems report no size at all. A full one still fails its writes.
  if (error || space.capacity == 0) return;
  require(space.available >= bytes, "{} of disk space is needed in {}, but only {} is free; {}",
          format_bytes(bytes), folder.string(), format_bytes(space.available), remedy);
}

}  // namespace bellows
