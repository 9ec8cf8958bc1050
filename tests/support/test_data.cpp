#include "support/test_data.h"

#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "base/file_descriptor.h"

namespace bellows::test {

namespace fs = std::filesystem;

fs::path data_path(std::string_view relative) {
  return fs::path(fs::exists(BELLOWS_TEST_DATA) ? BELLOWS_TEST_DATA : "tests/data") / relative;
}

std::optional<fs::path> reference_path(std::string_view relative) {
  for (const fs::path& path : {data_path(relative), fs::path(BELLOWS_REFERENCE_DIR) / relative}) {
    if (fs::exists(path)) return path;
  }
  return std::nullopt;
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = fs::temp_directory_path() / "bellows-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) fail("cannot make {}: {}", pattern, errno_message());
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TemporaryFolder::write(std::string_view name, std::string_view contents) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

}  // namespace bellows::test
