#include "forward/warm_tables.h"

#include <gtest/gtest.h>

#include <set>

#include "base/error.h"

namespace bellows::test {
namespace {

constexpr int kRows = 1000;
constexpr int kColumns = 512;
constexpr size_t kBytes = sizeof(Bf16) * kRows * kColumns;

Model with_table(Tensor::Reader reader) {
  Model model;
  model.layers.emplace_back().engram.emplace().tables.push_back(
      StoredMatrix::from_floats(Tensor("table", DType::BF16, {kRows, kColumns}, std::move(reader))));
  return model;
}

TEST(WarmTables, ReadsFromEvery64KiB) {
  constexpr size_t kSpan = 64 * size_t{1024};
  std::set<size_t> spans;
  const Model model = with_table([&](size_t offset, std::span<std::byte> out) {
    spans.insert(offset / kSpan);
    std::ranges::fill(out, std::byte{});
  });
  warm_tables(model, kBytes).join();
  EXPECT_EQ(spans.size(), ceil_div(kBytes, kSpan));
}

TEST(WarmTables, LeavesTablesThatWouldCrowdTheHost) {
  const Model model = with_table([](size_t /*offset*/, std::span<std::byte> /*out*/) {});
  EXPECT_FALSE(warm_tables(model, kBytes - 1).joinable());
}

TEST(WarmTables, GivesUpOnATableThatCannotBeRead) {
  int reads = 0;
  const Model model = with_table([&](size_t /*offset*/, std::span<std::byte> /*out*/) {
    ++reads;
    fail("the table is damaged");
  });
  warm_tables(model, kBytes).join();
  EXPECT_EQ(reads, 1);
}

}  // namespace
}  // namespace bellows::test
