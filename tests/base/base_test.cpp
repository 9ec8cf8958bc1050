#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>
#include <sys/stat.h>

#include <cmath>
#include <limits>
#include <random>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/mapped_file.h"
#include "base/numeric.h"
#include "base/units.h"
#include "support/test_data.h"

namespace bellows {
namespace {

using testing::HasSubstr;

auto throws_error(const std::string& part) { return testing::ThrowsMessage<Error>(HasSubstr(part)); }

std::string nested_arrays(size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); }

/// A random value whose objects often repeat a key.
std::string random_json(std::mt19937& random, int depth) {
  constexpr std::array kScalars{"null",   "true",          "false", "-7", "18446744073709551615",
                                "2.5e-3", R"("a\n\u00e9")"};
  if (depth == 0 || random() % 4 == 0) return kScalars.at(random() % kScalars.size());
  const bool is_object = random() % 2 == 0;
  std::string text = is_object ? "{" : "[";
  for (size_t left = random() % 5; left > 0; --left) {
    if (is_object) text += '"' + std::to_string(random() % 4) + "\":";
    text += random_json(random, depth - 1);
    if (left > 1) text += ',';
  }
  return text + (is_object ? '}' : ']');
}

TEST(Json, AgreesWithTheLibrarysParser) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const std::string text = random_json(random, 4);
    ASSERT_EQ(parse_json(text, "text").dump(), Json::parse(text).dump()) << text;
  }
}

TEST(Json, RepeatedKeyKeepsItsFirstPlaceAndLastValue) {
  EXPECT_EQ(parse_json(R"({"z": 1, "a": 2, "z": [3]})", "text").dump(), R"({"z":[3],"a":2})");
}

TEST(Json, ReadsAnObjectAsLargeAsAVocabulary) {
  constexpr int kKeys = 200'000;
  std::string text = "{";
  for (int key = 0; key < kKeys; ++key) text += '"' + std::to_string(key) + "\":" + std::to_string(key) + ',';
  text.back() = '}';
  const Json object = parse_json(text, "text");
  EXPECT_EQ(object.size(), kKeys);
  EXPECT_EQ(object.back(), kKeys - 1);
}

TEST(Json, HalfASurrogatePairBecomesTheReplacementCharacter) {
  EXPECT_EQ(parse_json(R"("a\ud83d \ude00\ud83d\ud83d\ude00 \\ud83d\ud83d")", "text"),
            "a\uFFFD \uFFFD\uFFFD\U0001F600 \\ud83d\uFFFD");
}

TEST(Json, LimitsNesting) {
  EXPECT_EQ(parse_json(nested_arrays(kMaxJsonDepth), "body").dump(), nested_arrays(kMaxJsonDepth));
  EXPECT_THAT([] { parse_json(nested_arrays(kMaxJsonDepth + 1), "body"); },
              throws_error("body nests deeper"));
  EXPECT_THAT([] { parse_json(std::string(kMiB, '['), "body"); }, throws_error("body nests deeper"));
}

TEST(Json, RefusesWhatIsNotJson) {
  using std::string_view_literals::operator""sv;
  for (const auto text :
       {""sv, "{"sv, "[1,]"sv, "{} {}"sv, "NaN"sv, "1e999"sv, "\"\xff\""sv, R"("\ud80")"sv}) {
    EXPECT_THAT([&] { parse_json(text, "body"); }, throws_error("body is not valid JSON")) << text;
  }
}

TEST(Json, NamesTheFileThatIsBroken) {
  const test::TemporaryFolder folder;
  EXPECT_EQ(read_json_file(folder.write("good.json", "[1]")).dump(), "[1]");
  EXPECT_THAT([&] { read_json_file(folder.write("bad.json", "[1")); }, throws_error("bad.json"));
  EXPECT_THAT([&] { read_json_file(folder.write("empty.json", "")); }, throws_error("empty.json"));
}

TEST(MappedFile, HoldsTheWholeFile) {
  const test::TemporaryFolder folder;
  const std::string contents = std::string(5000, 'x') + '\0' + "end";
  const MappedFile file(folder.write("file", contents));
  EXPECT_EQ(file.text(), contents);
  EXPECT_EQ(file.bytes().size(), contents.size());
  EXPECT_TRUE(MappedFile(folder.write("empty", "")).bytes().empty());
}

TEST(MappedFile, RefusesAllButRegularFiles) {
  const test::TemporaryFolder folder;
  const auto pipe = folder.path() / "pipe";
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_THAT([&] { return MappedFile(folder.path() / "absent").text().size(); },
              throws_error("absent: No such file"));
  EXPECT_THAT([&] { return MappedFile(folder.path()).text().size(); }, throws_error("not a regular file"));
  EXPECT_THAT([&] { return MappedFile(pipe).text().size(); }, throws_error("not a regular file"));
}

TEST(Bf16, RoundsEveryFiniteValueToNearestWithTiesToEven) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    if (!std::isfinite(Bf16{static_cast<uint16_t>(bits)}.value())) continue;
    const auto rounded = [&](uint32_t rest) {
      return Bf16::from(std::bit_cast<float>(bits << 16 | rest)).bits;
    };
    ASSERT_EQ(rounded(0), bits);
    ASSERT_EQ(rounded(0x7fff), bits);
    ASSERT_EQ(rounded(0x8000), bits + bits % 2);
    ASSERT_EQ(rounded(0x8001), bits + 1);
  }
}

TEST(Bf16, KeepsInfinityAndNan) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(Bf16::from(kInfinity).value(), kInfinity);
  EXPECT_EQ(Bf16::from(-kInfinity).value(), -kInfinity);
  // Plain rounding would make infinity of the first and zero of the second.
  EXPECT_TRUE(std::isnan(Bf16::from(std::bit_cast<float>(0x7f800001U)).value()));
  EXPECT_TRUE(std::isnan(Bf16::from(std::bit_cast<float>(0xffffffffU)).value()));
}

TEST(Log, EscapesControlCharactersOnly) {
  EXPECT_EQ(escape_controls("a\r\n\x1b[2J\x7f"), R"(a\x0d\x0a\x1b[2J\x7f)");
  EXPECT_EQ(escape_controls(std::string(1, '\0')), R"(\x00)");
  EXPECT_EQ(escape_controls("é 中文 {} %s"), "é 中文 {} %s");
}

TEST(Log, WritesAUsersTextAsOneLine) {
  testing::internal::CaptureStderr();
  log_warning("model {}", "{}\nerror forged");
  const std::string written = testing::internal::GetCapturedStderr();
  EXPECT_THAT(written, testing::EndsWith("model {}\\x0aerror forged\n"));
  EXPECT_EQ(written.find('\n'), written.size() - 1);
}

TEST(Units, FormatsBytesToThreeDigits) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(999), "999 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(527 * kMiB), "527 MiB");
  EXPECT_EQ(format_bytes(31 * kGiB / 2), "15.5 GiB");
}

}  // namespace
}  // namespace bellows
