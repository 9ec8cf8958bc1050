#include "checkpoint/safetensors.h"

#include <gtest/gtest.h>

#include <random>

#include "checkpoint/refusal.h"
#include "checkpoint/safetensors_writer.h"
#include "support/test_data.h"

namespace bellows {
namespace {

namespace fs = std::filesystem;
using test::refuses;

constexpr std::string_view kTwoTensors = R"({"__metadata__":{"format":"pt"},)"
                                         R"("b":{"dtype":"I32","shape":[1,2],"data_offsets":[2,10]},)"
                                         R"("a":{"dtype":"BF16","shape":[],"data_offsets":[0,2]}})";

std::string length_prefix(uint64_t length) { return {reinterpret_cast<const char*>(&length), sizeof length}; }

std::string shard(std::string_view header, std::string_view data = "0123456789") {
  return length_prefix(header.size()).append(header).append(data);
}

std::string one_tensor(std::string_view dtype, std::string_view shape, std::string_view offsets) {
  std::string header = R"({"x":{"dtype":)";
  header.append(dtype).append(R"(,"shape":)").append(shape).append(R"(,"data_offsets":)").append(offsets);
  return shard(header + "}}");
}

std::string contents(const Tensor& tensor) {
  std::string bytes(tensor.bytes(), '\0');
  tensor.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void expect_same_tensors(const Checkpoint& actual, const Checkpoint& expected) {
  ASSERT_EQ(actual.tensors().size(), expected.tensors().size());
  for (const auto& [name, tensor] : expected.tensors()) {
    const Tensor& copy = actual.tensors().at(name);
    ASSERT_EQ(copy.dtype(), tensor.dtype()) << name;
    ASSERT_EQ(copy.shape(), tensor.shape()) << name;
    ASSERT_TRUE(contents(copy) == contents(tensor)) << name;
  }
}

class Safetensors : public testing::Test {
 protected:
  Checkpoint::Tensors read(std::string_view file) {
    return read_safetensors(folder.write("x.safetensors", file));
  }
  Checkpoint open() { return open_safetensors_folder(folder.path()); }

  test::TemporaryFolder folder;
};

TEST_F(Safetensors, ReadsUnalignedTensorsInAnyOrder) {
  const auto tensors = read(shard(kTwoTensors));
  ASSERT_EQ(tensors.size(), 2U);
  EXPECT_EQ(contents(tensors.at("a")), "01");
  EXPECT_EQ(contents(tensors.at("b")), "23456789");
  EXPECT_EQ(tensors.at("b").shape(), (std::vector<int64_t>{1, 2}));
  EXPECT_EQ(tensors.at("b").dtype(), DType::I32);
}

TEST_F(Safetensors, NamesTheFaultOfAMalformedFile) {
  const std::vector<std::pair<std::string, std::string_view>> cases = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {length_prefix(~uint64_t{0}) + "{}", "not a safetensors file"},
      {shard("{"), "not valid JSON"},
      {shard("[]"), "not a JSON object"},
      {shard(R"({"x":1})"), "entry for x is malformed"},
      {one_tensor("4", "[1]", "[0,4]"), "malformed"},
      {one_tensor(R"("F8_E4M3")", "[4]", "[0,4]"), "type F8_E4M3"},
      {one_tensor(R"("F32")", "[-1]", "[0,4]"), "malformed"},
      {one_tensor(R"("F32")", "[1.0]", "[0,4]"), "malformed"},
      {one_tensor(R"("F32")", "[18446744073709551615]", "[0,4]"), "malformed"},
      {one_tensor(R"("F32")", "[1]", "[4]"), "malformed"},
      {one_tensor(R"("F32")", "[1]", "[18446744073709551614,2]"), "malformed"},
      {one_tensor(R"("F32")", "[2]", "[0,4]"), "disagree"},
      {one_tensor(R"("F32")", "[1]", "[4,0]"), "disagree"},
      {one_tensor(R"("F32")", "[4611686018427387905]", "[0,4]"), "disagree"},
      {one_tensor(R"("F32")", "[4294967296,4294967296]", "[0,0]"), "disagree"},
      {one_tensor(R"("F32")", "[1]", "[7,11]"), "truncated"},
      {one_tensor(R"("F32")", "[1]", "[9223372036854775803,9223372036854775807]"), "truncated"},
      {shard(R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},)"
             R"("b":{"dtype":"F32","shape":[1],"data_offsets":[3,7]}})"),
       "a and b overlap"},
  };
  for (const auto& fault : cases) {
    EXPECT_TRUE(refuses([&] { read(fault.first); }, fault.second)) << fault.first;
  }
}

TEST_F(Safetensors, CallsEveryProperPrefixTruncated) {
  const std::string whole = shard(kTwoTensors);
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_TRUE(refuses([&] { read(whole.substr(0, length)); }, "truncated")) << length;
  }
}

TEST_F(Safetensors, ADamagedHeaderIsRefusedOrStaysWithinTheData) {
  constexpr std::string_view kAlphabet = "0123456789012345678901234567890123456789-.e,:[]{}\"ab";
  std::mt19937 random(7);
  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string header(kTwoTensors);
    header.replace(random() % header.size(), random() % 3, random() % 3,
                   kAlphabet[random() % kAlphabet.size()]);
    Checkpoint::Tensors tensors;
    if (refuses([&] { tensors = read(shard(header)); }, "x.safetensors")) continue;
    ++accepted;
    for (const auto& [name, tensor] : tensors) {
      ASSERT_NE(std::string_view("0123456789").find(contents(tensor)), std::string_view::npos) << header;
    }
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 1900);
}

TEST_F(Safetensors, WithoutAnIndexReadsEveryShard) {
  EXPECT_TRUE(refuses([&] { open(); }, "holds no .safetensors file"));
  folder.write("one.safetensors", shard(kTwoTensors));
  folder.write("two.safetensors", one_tensor(R"("F32")", "[1]", "[0,4]"));
  EXPECT_EQ(open().tensors().size(), 3U);
  folder.write("three.safetensors", shard(kTwoTensors));
  EXPECT_TRUE(refuses([&] { open(); }, "repeats tensor a"));
  folder.write(kSingleShard, shard(kTwoTensors));
  EXPECT_EQ(open().tensors().size(), 2U);
}

TEST_F(Safetensors, NamesTheFaultOfAnIndex) {
  folder.write("one.safetensors", shard(kTwoTensors));
  const std::vector<std::pair<std::string_view, std::string_view>> cases = {
      {"[]", "no weight_map"},
      {R"({"weight_map":{}})", "no weight_map"},
      {R"({"weight_map":{"a":1}})", "its own folder"},
      {R"({"weight_map":{"a":"../one.safetensors"}})", "its own folder"},
      {R"({"weight_map":{"a":"/one.safetensors"}})", "its own folder"},
      {R"({"weight_map":{"a":"one.safetensors\u0000"}})", "its own folder"},
      {R"({"weight_map":{"a":"two.safetensors"}})", "two.safetensors is missing"},
      {R"({"weight_map":{"c":"one.safetensors"}})", "tensor c is missing from one.safetensors"},
  };
  for (const auto& [index, cause] : cases) {
    folder.write(kShardIndex, index);
    EXPECT_TRUE(refuses([&] { open(); }, cause)) << index;
  }
}

TEST_F(Safetensors, RefusesADocumentThatIsAnLfsPointer) {
  folder.write(kSingleShard, shard(kTwoTensors));
  folder.write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_FALSE(open().read_text("config.json"));
  EXPECT_TRUE(refuses([&] { std::ignore = open().read_text("tokenizer.json"); }, "git lfs pull"));
}

TEST_F(Safetensors, WritesAFolderThatReadsBack) {
  const Checkpoint original = open_safetensors_folder(test::data_path("golden/tiny-mixed"));
  bool finished = false;
  const auto progress = [&](std::string_view /*label*/, size_t done, size_t total) {
    finished = done == total;
  };
  write_safetensors_folder(original, folder.path(), progress, 200'000);
  EXPECT_TRUE(finished);
  EXPECT_GT(std::distance(fs::directory_iterator(folder.path()), {}), 10);
  expect_same_tensors(open(), original);
  EXPECT_EQ(open().read_text("quantization_audit.json"), original.read_text("quantization_audit.json"));
  EXPECT_TRUE(
      refuses([&] { write_safetensors_folder(original, folder.path(), nullptr); }, "not an empty folder"));
}

TEST_F(Safetensors, AWriteThatCannotFinishLeavesNothing) {
  const auto write = [&](int64_t elements) {
    const Tensor broken("x", DType::F32, {elements},
                        [](size_t, std::span<std::byte>) { fail("unreadable"); });
    write_safetensors_folder({"test", {{"x", broken}}, nullptr}, folder.path(), nullptr);
  };
  EXPECT_TRUE(refuses([&] { write(int64_t{1} << 60); }, "disk space is needed"));
  EXPECT_TRUE(refuses([&] { write(4); }, "unreadable"));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(Safetensors, SpilledTensorsNoLongerReadTheirSource) {
  int reads = 0;
  const auto reader = [&](size_t /*offset*/, std::span<std::byte> out) {
    std::ranges::fill(out, std::byte{'z'});
    ++reads;
  };
  const Tensor a("a", DType::I32, {1}, reader);
  const Tensor b("b", DType::I32, {1}, reader);
  const Checkpoint original("test", {{"a", a}, {"b", b}}, nullptr);
  const Checkpoint spilled =
      spill_tensors(original, [](std::string_view name) { return name == "a"; }, folder.path(), nullptr);
  EXPECT_TRUE(fs::is_empty(folder.path()));
  EXPECT_EQ(contents(spilled.tensors().at("a")), "zzzz");
  EXPECT_EQ(reads, 1);
  EXPECT_EQ(contents(spilled.tensors().at("b")), "zzzz");
  EXPECT_EQ(reads, 2);
}

}  // namespace
}  // namespace bellows
