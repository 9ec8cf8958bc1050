#include "engine/sampler.h"

#include <gtest/gtest.h>

#include <limits>
#include <set>

#include "base/error.h"

namespace bellows {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// What the next row makes of logits that are all `logit`, in a step where other rows' edits come first.
std::vector<float> edited(const Sampler& sampler, float logit) {
  std::vector<LogitEdit> edits(3, {.token = 0, .bias = 1000});
  const RowSampling row = sampler.next_row(0, edits);
  std::vector<float> logits(5, logit);
  std::set<Token> seen;
  for (const LogitEdit& edit : std::span(edits).subspan(row.first_edit, row.edits)) {
    EXPECT_TRUE(seen.insert(edit.token).second) << "token " << edit.token << " has two edits";
    logits.at(edit.token) = edit.apply(logit);
  }
  return logits;
}

TEST(TokenMask, CutsTheVocabularyWhereSuppressedIdsEndIt) {
  const TokenMask mask(10, std::vector<Token>{12, 9, 3, 8, 10, 3, -1, 6});
  EXPECT_EQ(mask.candidates(), 8);
  EXPECT_EQ(std::vector(mask.suppressed().begin(), mask.suppressed().end()), (std::vector<Token>{3, 6}));
  EXPECT_THROW(TokenMask(2, std::vector<Token>{0, 1}), Error);
}

TEST(Sampler, NoBiasLiftsTheMask) {
  const GenerationRequest request{.sampling = {.logit_bias = {{0, 2}, {1, 100}, {7, 100}}}};
  const Sampler sampler(request, TokenMask(5, std::vector<Token>{1}));
  EXPECT_EQ(edited(sampler, 1), (std::vector<float>{3, -kInfinity, 1, 1, 1}));
}

TEST(Sampler, PenaltiesCountGeneratedTokensOnlyAndFollowTheBias) {
  const GenerationRequest request{.prompt = {4, 4},
                                  .sampling = {.presence_penalty = 0.5,
                                               .frequency_penalty = 0.25,
                                               .repetition_penalty = 2,
                                               .logit_bias = {{2, 4}}}};
  Sampler sampler(request, TokenMask(5));
  for (const Token token : {1, 2, 1, 1}) sampler.accept(token);
  EXPECT_EQ(edited(sampler, 8), (std::vector<float>{8, 8.0 / 2 - 0.5 - 0.75, 12.0 / 2 - 0.5 - 0.25, 8, 8}));
  EXPECT_EQ(edited(sampler, -8), (std::vector<float>{-8, -16 - 0.5 - 0.75, -8 - 0.5 - 0.25, -8, -8}));
}

TEST(Sampler, StopTokensGetTheirOwnBiasBackAtTheMinimumLength) {
  const GenerationRequest request{
      .sampling = {.logit_bias = {{3, 5}}}, .min_tokens = 2, .stop_tokens = {3, 1, 0, 0, 99, -4}};
  Sampler sampler(request, TokenMask(5, std::vector<Token>{1}));
  sampler.accept(2);
  EXPECT_EQ(edited(sampler, 1), (std::vector<float>{-kInfinity, -kInfinity, 1, -kInfinity, 1}));
  sampler.accept(2);
  EXPECT_EQ(edited(sampler, 1), (std::vector<float>{1, -kInfinity, 1, 6, 1}));
}

TEST(Sampler, ATinyTemperatureIsGreedyAndAnAbsentSeedIsRandom) {
  std::vector<LogitEdit> edits;
  const auto row = [&](const SamplingOptions& options) {
    return Sampler({.sampling = options}, TokenMask(5)).next_row(17, edits);
  };
  EXPECT_EQ(row({.temperature = 1e-7F}).temperature, 0);
  EXPECT_EQ(row({.seed = 5}).seed, 5);
  EXPECT_EQ(row({}).position, 17);
  EXPECT_NE(row({}).seed, row({}).seed);
  EXPECT_TRUE(edits.empty());
}

TEST(Sampler, RefusesOptionsOutsideTheirRange) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  EXPECT_NO_THROW(check_sampling({.temperature = 0, .min_p = 1, .logit_bias = {{4, -kInfinity}}}, 5));
  for (const SamplingOptions& options : std::vector<SamplingOptions>{{.temperature = -1},
                                                                     {.temperature = kNan},
                                                                     {.top_k = -1},
                                                                     {.top_p = 0},
                                                                     {.min_p = 2},
                                                                     {.frequency_penalty = kInfinity},
                                                                     {.repetition_penalty = 0},
                                                                     {.logit_bias = {{5, 1}}},
                                                                     {.logit_bias = {{0, kNan}}}}) {
    EXPECT_THROW(check_sampling(options, 5), Error);
  }
}

}  // namespace
}  // namespace bellows
