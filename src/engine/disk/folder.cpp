#include "engine/disk/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdio>
#include <memory>

#include "base/error.h"

namespace bellows::disk {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNanoseconds = 1'000'000'000;

void check(bool succeeded) {
  if (succeeded) return;
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) throw Shortage(errno_message());
  throw Error(errno_message());
}

void make_private_folders(const fs::path& folder) {
  fs::path made;
  for (const fs::path& part : folder) {
    made /= part;
    std::error_code ignored;
    if (!fs::is_directory(made, ignored)) check(::mkdir(made.c_str(), S_IRWXU) == 0 || errno == EEXIST);
  }
}

FileDescriptor open_private_folder(const fs::path& path) try {
  make_private_folders(path);
  FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  require(folder.valid() || (errno != ENOTDIR && errno != ELOOP), "it is a file or a symbolic link");
  struct stat status{};
  check(folder.valid() && ::fstat(folder.get(), &status) == 0);
  require(status.st_uid == ::geteuid(), "it belongs to another user");
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) check(::fchmod(folder.get(), S_IRWXU) == 0);
  return folder;
} catch (const Error& error) {
  fail("cannot keep conversations in {}: {}; choose another --session-dir", path.string(), error.what());
}

}  // namespace

size_t File::size() const {
  struct stat status{};
  check(::fstat(descriptor_.get(), &status) == 0);
  return static_cast<size_t>(status.st_size);
}

void File::read(size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check(count >= 0);
    require(count > 0, "it is cut short");
    offset += count;
    out = out.subspan(count);
  }
}

void File::write(size_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check(count > 0);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::flush() const {
  check(::fsync(descriptor_.get()) == 0);
  ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_DONTNEED);
}

Folder::Folder(const fs::path& parent, const std::string& name)
    : path_(parent / name), descriptor_(open_private_folder(path_)) {}

bool Folder::try_lock() const {
  // Where the file system has no locks, the checksums still catch what two writers do to each other.
  return ::flock(descriptor_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::vector<Folder::Entry> Folder::list() const {
  const int own = ::openat(descriptor_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  check(own >= 0);
  const std::unique_ptr<DIR, void (*)(DIR*)> stream(::fdopendir(own), [](DIR* open) { ::closedir(open); });
  check(stream != nullptr);

  std::vector<Entry> entries;
  while (const dirent* entry = ::readdir(stream.get())) {
    struct stat status{};
    if (::fstatat(own, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(status.st_mode))
      continue;
    entries.push_back({.name = entry->d_name,
                       .bytes = static_cast<size_t>(status.st_size),
                       .time = status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec});
  }
  return entries;
}

File Folder::open(const std::string& name) const {
  // Without O_NONBLOCK, a pipe of that name would hang the call.
  FileDescriptor file(
      ::openat(descriptor_.get(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  check(file.valid());
  return File(std::move(file));
}

File Folder::create(const std::string& name) const {
  FileDescriptor file(
      ::openat(descriptor_.get(), name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  check(file.valid());
  return File(std::move(file));
}

void Folder::rename(const std::string& from, const std::string& to) const {
  check(::renameat(descriptor_.get(), from.c_str(), descriptor_.get(), to.c_str()) == 0);
  // Some file systems cannot sync a folder. A name that is lost in a crash costs only its conversation.
  ::fsync(descriptor_.get());
}

void Folder::remove(const std::string& name) const { ::unlinkat(descriptor_.get(), name.c_str(), 0); }

void Folder::set_time(const std::string& name, int64_t time) const {
  const timespec times[] = {{.tv_nsec = UTIME_OMIT}, {time / kNanoseconds, time % kNanoseconds}};
  ::utimensat(descriptor_.get(), name.c_str(), times, AT_SYMLINK_NOFOLLOW);
}

}  // namespace bellows::disk
