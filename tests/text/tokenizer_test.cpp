#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "support/test_data.h"
#include "text/detokenizer.h"
#include "text/unicode.h"
#include "text_fixtures.h"

namespace bellows {
namespace {

using test::pocket_text;
using Tokens = std::vector<Token>;

TokenizerData tiny_data() {
  return {.vocabulary = {"a", "b", "c", "Ġ", "ab", "bc", "aa", "abc", "aaaa"},
          .merges = {{"b", "c"}, {"a", "b"}, {"a", "a"}, {"aa", "aa"}},
          .split_patterns = {"[a-c]+"}};
}

TEST(Tokenizer, MergesByRankAndThenFromTheLeft) {
  const Tokenizer tokenizer(tiny_data());
  EXPECT_EQ(tokenizer.encode("abc"), (Tokens{0, 5}));
  EXPECT_EQ(tokenizer.encode("aaa"), (Tokens{6, 0}));
  EXPECT_EQ(tokenizer.encode("aaaaab a"), (Tokens{8, 4, 3, 0}));
  EXPECT_EQ(tokenizer.encode(""), Tokens{});
}

TEST(Tokenizer, IgnoreMergesTakesAKnownPieceWhole) {
  TokenizerData data = tiny_data();
  data.ignore_merges = true;
  EXPECT_EQ(Tokenizer(data).encode("abc abcc"), (Tokens{7, 3, 0, 5, 2}));
}

TEST(Tokenizer, RefusesDataThatContradictsItself) {
  TokenizerData data = tiny_data();
  data.merges.emplace_back("c", "c");
  EXPECT_ERROR(Tokenizer{data}, "merge 4 needs \"cc\"");
  data = tiny_data();
  data.split_patterns = {"("};
  EXPECT_ERROR(Tokenizer{data}, "does not compile");
}

TEST(Tokenizer, RefusesOtherKindsByName) {
  for (const auto& [old_text, new_text, named] :
       {std::array{"\"BPE\"", "\"Unigram\"", "model \"Unigram\""},
        {"\"NFC\"", "\"NFKC\"", "normalizer \"NFKC\""},
        {"\"Split\"", "\"Metaspace\"", "pre-tokenizer \"Metaspace\""},
        {"\"Isolated\"", "\"Removed\"", "behavior \"Removed\""},
        {"\"vocab\"", "\"words\"", "malformed vocabulary"}}) {
    const std::string changed = test::replace_all(test::pocket_file("tokenizer.json"), old_text, new_text);
    const std::map<std::string, std::string> files{{"tokenizer.json", changed}};
    EXPECT_ERROR(test::pocket_text_with(files), named);
  }
  const test::TemporaryFolder empty;
  EXPECT_ERROR(TextModel::load(empty.path()), "no tokenizer.json");
}

TEST(Tokenizer, QuotedControlTokensAreText) {
  const Tokenizer& tokenizer = pocket_text().tokenizer();
  const Tokens markers{*tokenizer.find_added("<|call|>")};
  MarkedText text("<|call|>");
  text.append("<|call|><|agens_end|><|think|><|agens", true);
  text.append("_end|><|agens_end|>");
  const Tokens tokens = tokenizer.encode(text, markers);
  Tokens added;
  std::ranges::copy_if(tokens, std::back_inserter(added), [](Token token) { return token >= 980; });
  EXPECT_EQ(added, tokenizer.encode("<|call|><|think|><|agens_end|>"));
  EXPECT_EQ(tokenizer.decode(tokens), text.text());
}

TEST(Tokenizer, BrokenUtf8CountsAsReplacementCharacters) {
  const Tokenizer& tokenizer = pocket_text().tokenizer();
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("a\xFF\xE4\xBD z\xED\xA0\x80\xC0\xAF\xF0\x9F")), "a�� z������");
}

// A quadratic step would take hours on these.
TEST(Tokenizer, TakesAMegabyteOfOneCharacter) {
  const Tokenizer& tokenizer = pocket_text().tokenizer();
  for (const std::string_view unit : {"l", " ", "\n", "<", "\u0301\u0316"}) {
    std::string text;
    while (text.size() < kMiB) text += unit;
    EXPECT_EQ(tokenizer.decode(tokenizer.encode(text)).size(), text.size()) << unit;
  }
}

TEST(Detokenizer, AddsUpToTheWholeInValidPieces) {
  const Tokenizer& tokenizer = pocket_text().tokenizer();
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    Tokens tokens = tokenizer.encode("né 🦊 ҉ 𝄞");
    for (int i = 0; i < round % 6; ++i)
      tokens[random() % tokens.size()] = static_cast<Token>(random() % 1100);
    Detokenizer detokenizer(tokenizer, false);
    std::string text;
    for (const Token token : tokens) {
      const std::string piece = detokenizer.feed(token);
      ASSERT_TRUE(is_valid_utf8(piece));
      text += piece;
    }
    ASSERT_EQ(text + detokenizer.flush(), tokenizer.decode(tokens));
  }
}

TEST(GenerationDefaults, SuppressesRowsThatHaveNoToken) {
  const GenerationDefaults& defaults = pocket_text().defaults();
  EXPECT_EQ(defaults.stop_tokens, (Tokens{982, 980}));
  EXPECT_EQ(defaults.suppressed_tokens,
            (Tokens{1013, 1014, 1015, 1016, 1017, 1018, 1019, 1020, 1021, 1022, 1023}));
  EXPECT_EQ(defaults.top_k, 20);
  EXPECT_FLOAT_EQ(defaults.top_p, 0.95F);
}

TEST(GenerationDefaults, LoadWithoutATokenizer) {
  const auto defaults = GenerationDefaults::load(files_in(test::data_path("golden/tiny-mixed")));
  EXPECT_EQ(defaults.stop_tokens, Tokens{479});
  ASSERT_EQ(defaults.suppressed_tokens.size(), 32U);
  EXPECT_EQ(defaults.suppressed_tokens.front(), 480);
}

TEST(GenerationDefaults, StopAtTheTokenizersEndToken) {
  const TextModel model =
      test::pocket_text_with({{"generation_config.json", ""}, {"config.json", R"({"eos_token_id": 980})"}});
  EXPECT_EQ(model.defaults().stop_tokens, (Tokens{980, 982}));
}

TEST(GenerationDefaults, NameAFieldThatMakesNoSense) {
  const auto load = [](const char* text) {
    return test::pocket_text_with({{"generation_config.json", text}});
  };
  EXPECT_ERROR(load(R"({"eos_token_id": ["x"]})"), "eos_token_id must be");
  EXPECT_ERROR(load(R"({"top_p": 7})"), "top_p in generation_config.json");
}

}  // namespace
}  // namespace bellows
