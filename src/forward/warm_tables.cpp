#include "forward/warm_tables.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace bellows {
namespace {

/// Linux maps 64 KiB around a fault.
constexpr size_t kStrideBytes = size_t{32} * 1024;

void touch(const StoredMatrix& table, const std::stop_token& stop) {
  const int stride = std::max(1, static_cast<int>(kStrideBytes / table.format().bytes(1, table.cols())));
  std::vector<float> values(table.cols());
  for (int row = 0; row < table.rows() && !stop.stop_requested(); row += stride)
    table.read_floats(row, values);
}

}  // namespace

std::jthread warm_tables(const Model& model, size_t spare_bytes) {
  std::vector<StoredMatrix> tables;
  for (const Layer& layer : model.layers) {
    if (layer.engram) std::ranges::copy(layer.engram->tables, std::back_inserter(tables));
  }
  size_t bytes = 0;
  for (const StoredMatrix& table : tables) bytes += table.format().bytes(table.rows(), table.cols());
  if (tables.empty() || bytes > spare_bytes) return {};

  return std::jthread([tables = std::move(tables)](const std::stop_token& stop) {
    try {
      for (const StoredMatrix& table : tables) touch(table, stop);
    } catch (const Error& error) {
      log_warning("{}", error.what());
    }
  });
}

}  // namespace bellows
