#include "checkpoint/hub/download.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "base/log.h"
#include "base/worker_pool.h"
#include "checkpoint/hub/checksum.h"

namespace bellows::hub {
namespace {

namespace fs = std::filesystem;

constexpr int kConnections = 4;
constexpr int kMaxFruitlessTries = 3;
constexpr std::chrono::milliseconds kRetryPause{500};

/// Ends a transfer because another has failed, whose error is the one to report.
struct Abandoned : std::exception {};

class Download {
 public:
  Download(const Remote& remote, const Cache& cache, std::vector<RemoteFile> files, const Progress& progress)
      : remote_(remote), cache_(cache), files_(std::move(files)), progress_(progress) {
    for (const RemoteFile& file : files_) {
      total_ += file.bytes;
      held_.push_back(is_cached(file) ? file.bytes : partial_bytes(file));
    }
  }

  void run(WorkerPool& pool) {
    make_folders(cache_.blobs());
    require_free_space(cache_.blobs(), total_ - bytes_held(),
                       "free some, or set HF_HOME to a folder on another disk");
    pool.for_each(std::ssize(files_), [this](int64_t index, int /*worker*/) {
      try {
        fetch(index);
      } catch (const Abandoned&) {
        return;
      } catch (...) {
        failed_ = true;
        throw;
      }
    });
  }

 private:
  [[nodiscard]] size_t bytes_held() const { return std::accumulate(held_.begin(), held_.end(), size_t{0}); }

  [[nodiscard]] bool is_cached(const RemoteFile& file) const {
    return size_on_disk(cache_.blobs() / file.checksum) == file.bytes;
  }

  [[nodiscard]] size_t partial_bytes(const RemoteFile& file) const {
    return std::min(size_on_disk(cache_.partial_blob(file.checksum)).value_or(0), file.bytes);
  }

  void report(size_t index, size_t held) {
    const std::scoped_lock lock(reporting_);
    held_[index] = held;
    if (progress_) progress_("Downloading", bytes_held(), total_);
  }

  void fetch(size_t index) {
    const RemoteFile& file = files_[index];
    const OutputFile lock = cache_.lock(file.checksum);
    if (is_cached(file)) {
      report(index, file.bytes);
    } else {
      // What an earlier run left may be the part that is wrong, so a resumed file gets a second chance.
      const bool resumed = partial_bytes(file) > 0;
      require(complete_blob(index) || (resumed && complete_blob(index)),
              "{} of {} arrived with the wrong checksum; try again, and check any proxy or mirror", file.name,
              remote_.repository());
    }
    cache_.link(file.checksum, remote_.commit(), file.name);
  }

  /// Returns whether the checksum was right. Either way the partial blob is gone.
  bool complete_blob(size_t index) {
    const RemoteFile& file = files_[index];
    const fs::path partial = cache_.partial_blob(file.checksum);
    const OutputFile output(partial);
    for (int fruitless = 0; partial_bytes(file) < file.bytes;) {
      const size_t before = partial_bytes(file);
      try {
        transfer(index, output);
      } catch (const NetworkError& error) {
        fruitless = partial_bytes(file) > before ? 0 : fruitless + 1;
        if (fruitless == kMaxFruitlessTries) throw;
        log_warning("Resuming {} ({})", file.name, error.what());
        std::this_thread::sleep_for(fruitless * kRetryPause);
      }
    }
    if (!has_checksum(partial, file.checksum)) {
      std::error_code ignored;
      fs::remove(partial, ignored);
      return false;
    }
    ::fdatasync(output.descriptor());  // a blob is trusted from now on, even after a power cut
    move_file(partial, cache_.blobs() / file.checksum);
    return true;
  }

  void transfer(size_t index, const OutputFile& output) {
    const RemoteFile& file = files_[index];
    const size_t offset = partial_bytes(file);
    size_t received = 0;
    remote_.read(file.name, offset, [&](const Response& response, std::string_view piece) {
      if (failed_) throw Abandoned();
      const size_t position = (response.status == 206 ? offset : 0) + received;
      require(position + piece.size() <= file.bytes,
              "{} is longer than the hub said; check any proxy or mirror", file.name);
      output.write(position, std::as_bytes(std::span(piece)));
      received += piece.size();
      report(index, std::max(offset, position + piece.size()));
    });
    if (partial_bytes(file) < file.bytes) throw NetworkError(file.name + " ended early; try again");
  }

  const Remote& remote_;
  const Cache& cache_;
  std::vector<RemoteFile> files_;
  const Progress& progress_;
  size_t total_ = 0;
  std::mutex reporting_;
  std::vector<size_t> held_;  // bytes of each file
  std::atomic<bool> failed_ = false;
};

}  // namespace

void download_files(const Remote& remote, const Cache& cache, const std::vector<std::string>& names,
                    const Progress& progress) {
  std::vector<RemoteFile> files;
  for (const std::string& name : names) {
    if (!size_on_disk(cache.snapshot(remote.commit()) / name)) files.push_back({name});
  }
  if (files.empty()) return;
  WorkerPool pool(kConnections);
  pool.for_each(std::ssize(files),
                [&](int64_t i, int /*worker*/) { files[i] = remote.describe(files[i].name); });
  Download(remote, cache, std::move(files), progress).run(pool);
}

}  // namespace bellows::hub
