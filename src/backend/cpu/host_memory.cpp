#include "backend/cpu/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "base/numeric.h"
#include "base/units.h"

namespace bellows::cpu {
namespace {

namespace fs = std::filesystem;

/// Nothing if the file is missing or says "max".
std::optional<size_t> read_number(const fs::path& file) {
  size_t number = 0;
  if (std::ifstream(file) >> number) return number;
  return std::nullopt;
}

/// From a file whose lines begin with a name and a number; 0 if there is no such line.
size_t read_field(const fs::path& file, std::string_view field) {
  std::ifstream lines(file);
  std::string name;
  for (size_t number = 0; lines >> name >> number;) {
    if (name == field) return number;
    lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return 0;
}

/// What one version of control groups calls things.
struct GroupFiles {
  std::string_view marker;  // comes before the group's path in /proc/self/cgroup
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr GroupFiles kGroupVersions[] = {
    {"0::/", "sys/fs/cgroup", "memory.max", "memory.current", "active_file", "inactive_file"},
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file", "total_inactive_file"}};

void apply_limit(DeviceMemory& memory, const fs::path& group, const GroupFiles& files) {
  const std::optional<size_t> limit = read_number(group / files.limit);
  if (!limit) return;
  const fs::path statistics = group / "memory.stat";
  const size_t cache =
      read_field(statistics, files.active_cache) + read_field(statistics, files.inactive_cache);
  const size_t usage = read_number(group / files.usage).value_or(0);
  const size_t held = usage - std::min(usage, cache);
  memory.total = std::min(memory.total, *limit);
  memory.free = std::min(memory.free, *limit - std::min(*limit, held));
}

/// Touches every cache line. A core fetches several streams faster than one.
uint8_t read_lines(std::span<const std::byte> memory) {
  constexpr size_t kLine = 64;
  constexpr size_t kStreams = 4;
  const size_t length = memory.size() / kStreams;
  std::byte seen{};
  for (size_t offset = 0; offset < length; offset += kLine) {
    for (size_t stream = 0; stream < kStreams; ++stream) seen ^= memory[stream * length + offset];
  }
  return static_cast<uint8_t>(seen);
}

}  // namespace

DeviceMemory host_memory(const fs::path& root) {
  const fs::path meminfo = root / "proc/meminfo";
  DeviceMemory memory{read_field(meminfo, "MemTotal:") * 1024, read_field(meminfo, "MemAvailable:") * 1024};
  require(memory.total > 0, "cannot read the size of memory from {}: mount /proc", meminfo.string());

  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const GroupFiles& files : kGroupVersions) {
      const size_t marker = line.find(files.marker);
      if (marker == std::string::npos) continue;
      // Every enclosing group binds too. In a container only the outermost may be mounted.
      fs::path group = root / files.mount;
      apply_limit(memory, group, files);
      for (const fs::path& part : fs::path(line.substr(marker + files.marker.size()))) {
        apply_limit(memory, group /= part, files);
      }
    }
  }
  return memory;
}

Buffer allocate_host(size_t bytes) {
  constexpr size_t kHugePage = 2 * kMiB;
  const bool huge = bytes >= 4 * kHugePage;
  void* memory = nullptr;
  if (::posix_memalign(&memory, huge ? kHugePage : kBufferAlignment, std::max<size_t>(bytes, 1)) != 0) {
    fail("cannot allocate {} of memory: free some, or choose a smaller model or context",
         format_bytes(bytes));
  }
  // Streaming weights through small pages misses the TLB. It is only a hint, so a refusal does not matter.
  if (huge) ::madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

double measure_read_bandwidth(WorkerPool& pool, std::span<const std::byte> memory) {
  std::atomic<uint8_t> seen = 0;  // keeps the compiler from dropping the reads
  double best = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const Stopwatch stopwatch;
    pool.for_each(static_cast<int64_t>(ceil_div(memory.size(), kMiB)), [&](int64_t part, int /*worker*/) {
      const size_t first = part * kMiB;
      seen ^= read_lines(memory.subspan(first, std::min(kMiB, memory.size() - first)));
    });
    best = std::max(best, static_cast<double>(memory.size()) / stopwatch.seconds());
  }
  return best;
}

}  // namespace bellows::cpu
