#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/harness/op_test.h"

namespace bellows::test {
namespace {

using Tokens = std::vector<Token>;
using Settings = std::vector<RowSampling>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Draws any number of tokens from one row of logits, `rows` to a step.
class Sampler {
 public:
  Sampler(Rig& rig, const Values& logits, int rows, const std::vector<LogitEdit>& edits = {{}})
      : rig_(rig), step_(rig.step(RowClass::Reply, rows)), settings_(rig.array<RowSampling>(rows)) {
    for (int row = 0; row < rows; ++row) logits_.append(logits);
    op = {rig.float_rows(rows, logits.width), logits.width, settings_, rig.upload(edits),
          rig.array<Token>(rows)};
    const StepLimits limits{.reply_rows = rows, .sequences = rows};
    rig.set_scratch(rig.backend().sampling_scratch_bytes(logits.width, limits), limits);
  }

  Tokens draw(const Settings& settings) {
    Tokens tokens;
    while (tokens.size() < settings.size()) {
      Settings batch(step_.rows);
      const size_t count = std::min(batch.size(), settings.size() - tokens.size());
      std::copy_n(&settings[tokens.size()], count, batch.begin());
      rig_.write(settings_, batch);
      rig_.write(op.logits, logits_);
      rig_.poison_scratch();
      rig_.backend().sample(step_, op);
      const Tokens drawn = rig_.download(op.tokens, count);
      tokens.insert(tokens.end(), drawn.begin(), drawn.end());
    }
    return tokens;
  }

  SampleOp op;

 private:
  Rig& rig_;
  StepView step_;
  RowSampling* settings_;
  Values logits_;
};

/// The contract, by sorting the whole row.
class SortedRow {
 public:
  explicit SortedRow(const Values& logits) : logits_(logits.data), ranking_(logits.width) {
    for (float& logit : logits_) logit = std::isnan(logit) ? -kInfinity : logit;
    std::iota(ranking_.begin(), ranking_.end(), 0);
    const float* logit = logits_.data();
    std::stable_sort(ranking_.data(), ranking_.data() + ranking_.size(),
                     [logit](Token a, Token b) { return logit[a] > logit[b]; });
  }

  [[nodiscard]] Token token(size_t rank) const { return ranking_[rank]; }

  /// The running weight of each token that is left after the cuts.
  [[nodiscard]] std::vector<double> running_weights(const RowSampling& settings) const {
    std::vector<double> weights;
    for (const Token id : ranking_) {
      const double exponent = (double{logits_[id]} - logits_[ranking_[0]]) / settings.temperature;
      weights.push_back(std::round(0x1p32 * std::exp(exponent)));
      if (std::ssize(weights) == settings.top_k) break;
    }
    std::vector<double> running(weights.size());
    std::partial_sum(weights.begin(), weights.end(), running.begin());
    size_t kept = std::ranges::lower_bound(running, settings.top_p * running.back()) - running.begin() + 1;
    while (weights[kept - 1] < settings.min_p * 0x1p32) --kept;
    running.resize(kept);
    return running;
  }

  /// Backends round exp differently, so a draw this close to the edge between two tokens may give either.
  void expect_draws(const Settings& settings, const Tokens& tokens) const {
    const std::vector<double> running = running_weights(settings[0]);
    const double slack = 1e-7 * running.back();
    for (size_t i = 0; i < tokens.size(); ++i) {
      const auto total = static_cast<uint64_t>(running.back());
      const auto point = static_cast<double>(draw_below(settings[i].seed, settings[i].position, total));
      const auto at = [&](double x) { return token(std::ranges::upper_bound(running, x) - running.begin()); };
      EXPECT_TRUE(tokens[i] == at(point - slack) ||
                  tokens[i] == at(std::min(point + slack, running.back() - 1)))
          << "drew " << tokens[i] << ", not " << at(point) << ", at temperature " << settings[i].temperature
          << ", top_k " << settings[i].top_k << ", top_p " << settings[i].top_p << ", min_p "
          << settings[i].min_p;
    }
  }

 private:
  std::vector<float> logits_;
  Tokens ranking_;
};

Settings at_positions(RowSampling settings, int count) {
  settings.seed = 0x1234'5678'9abc'def0 + settings.top_k;
  Settings all(count, settings);
  for (int i = 0; i < count; ++i) all[i].position = i;
  return all;
}

Values row_of(const std::vector<float>& logits) { return {1, static_cast<int>(logits.size()), logits}; }

/// As from a trained model: a few likely tokens with low ids, above a broad floor.
Values peaked_logits(int vocabulary) {
  Values logits = random_values(1, vocabulary, 1, 2);
  for (int i = 0; i < 300; ++i) logits.data[i * 7 % 401] += 16 - 2 * std::log(static_cast<float>(i + 1));
  return logits;
}

const RowSampling kFilters[] = {
    {.temperature = 1},
    {.temperature = 0.7F, .top_k = 1},
    {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F},
    {.temperature = 1.5F, .top_k = 128, .top_p = 0.9F, .min_p = 0.05F},
    {.temperature = 2, .top_k = 129},
    {.temperature = 3, .top_k = 5000, .top_p = 0.7F},
    {.temperature = 1, .top_k = 1'000'000, .min_p = 0.1F},
    {.temperature = 0.8F, .top_p = 0.8F},
    {.temperature = 0.05F, .top_p = 0.99F, .min_p = 1e-4F},
};

class Sampling : public OpTest {
 protected:
  void expect_contract(const Values& logits, int draws) {
    const SortedRow sorted(logits);
    Sampler sampler(fast(), logits, draws);
    EXPECT_EQ(sampler.draw({{}}), Tokens{sorted.token(0)});
    for (const RowSampling& filter : kFilters) {
      const Settings settings = at_positions(filter, draws);
      sorted.expect_draws(settings, sampler.draw(settings));
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Sampling, every_backend(), backend_name);

TEST(DrawBelow, IsPhilox) {
  // Random123's known answer for a zero key and counter starts 6627e8d5 e169c58d. Its other two have counters
  // that no position gives.
  EXPECT_EQ(draw_below(0, 0, UINT64_MAX) + 1, 0xe169c58d'6627e8d5);
  EXPECT_EQ(draw_below(0, 0, 256), 0xe1);
  EXPECT_NE(draw_below(0, 1, UINT64_MAX), draw_below(0, 0, UINT64_MAX));
  EXPECT_NE(draw_below(uint64_t{1} << 32, 0, UINT64_MAX), draw_below(0, 0, UINT64_MAX));
}

TEST_P(Sampling, FollowsTheContract) {
  expect_contract(random_values(1, 1, 1), 1);
  expect_contract(random_values(1, 263, 2), 2);
  expect_contract(peaked_logits(17001), 2);
}

TEST_P(Sampling, FollowsTheContractOnARealVocabulary) {
  expect_contract(peaked_logits(kRealVocabulary), 4);
  expect_contract(random_values(1, kRealVocabulary, 3).rounded(), 4);
}

TEST_P(Sampling, TiesGoToTheLowerId) {
  Values logits = Values::filled(1, 9001, 0);
  for (int token = 0; token < logits.width; token += 2) logits.data[token] = -0.0F;
  expect_contract(logits, 2);
}

TEST_P(Sampling, FindsLikelyTokensThatCrowdTogether) {
  Values logits = random_values(1, 20000, 4, 0.01F);
  for (int token = 0; token < logits.width; ++token)
    logits.data[token] += 3 + 1e-4F * static_cast<float>(token);
  expect_contract(logits, 2);
}

TEST_P(Sampling, DrawsFarDownTheRankingAtAnyScale) {
  const auto expect_draws = [this](float temperature, const auto& change) {
    Values logits = random_values(1, 30000, 6);
    std::ranges::transform(logits.data, logits.data.begin(), change);
    for (const float top_p : {1.0F, 0.9F}) {
      const Settings settings = at_positions({.temperature = temperature, .top_p = top_p}, 16);
      SortedRow(logits).expect_draws(settings, Sampler(fast(), logits, 16).draw(settings));
    }
  };
  // On the edges of any histogram's bins, and just below zero.
  expect_draws(1, [](float logit) { return std::round(logit * 256) / 256; });
  expect_draws(1, [](float logit) { return logit < 0 ? logit * 1e-40F : logit; });
  expect_draws(1, [](float logit) { return logit - 40; });
  expect_draws(1, [](float logit) { return logit + 1e5F; });
  expect_draws(1e-30F, [](float logit) { return logit * 1e-30F; });
  expect_draws(1e37F, [](float logit) { return logit * 1e37F; });
  expect_draws(1e38F, [](float logit) { return logit * 1e37F; });
  expect_draws(1e38F, [](float logit) { return logit; });
}

TEST_P(Sampling, NeverDrawsNanOrMinusInfinity) {
  Values logits = random_values(1, 700, 5);
  for (int token = 0; token < logits.width; ++token) {
    if (token % 150 != 7) logits.data[token] = token % 2 == 0 ? kNan : -kInfinity;
  }
  expect_contract(logits, 2);
}

TEST_P(Sampling, RowsWithoutAFiniteTopAreGreedy) {
  const Settings settings = {{}, {.temperature = 1}, {.temperature = 1, .top_k = 2, .top_p = 0.5F}};
  EXPECT_EQ(Sampler(fast(), row_of({kNan, -kInfinity, -kNan}), 3).draw(settings), Tokens(3, 0));
  EXPECT_EQ(Sampler(fast(), row_of({1, kNan, kInfinity, kInfinity}), 3).draw(settings), Tokens(3, 2));
}

TEST_P(Sampling, ExtremeSettingsKeepTheFirstToken) {
  const Settings settings = {{.temperature = 1e-38F},
                             {.temperature = 5, .top_p = 0},
                             {.temperature = 5, .min_p = 1},
                             {.temperature = 1e30F, .top_k = 1}};
  EXPECT_EQ(Sampler(fast(), row_of({1, -3e38F, 2.5F, 2}), 4).draw(settings), Tokens(4, 2));
}

TEST_P(Sampling, EditsApplyInOrderToTheirOwnRow) {
  Values logits = Values::filled(1, 9000, -9);
  logits.data[5] = 6;
  logits.data[4100] = 4;
  logits.data[8999] = -1;
  const std::vector<LogitEdit> edits = {{.token = 5, .bias = -kInfinity},
                                        {.token = 4100, .bias = -5, .repetition = 2},               // -2
                                        {.token = 5, .bias = 2, .repetition = 2, .penalty = 0.1F},  // 3.9
                                        {.token = 5, .bias = 4, .repetition = 2, .penalty = 0.9F},  // 4.1
                                        {.token = 77, .bias = 16}};
  const Settings settings = {{},
                             {.edits = 1},
                             {.edits = 2},
                             {.first_edit = 2, .edits = 1},
                             {.first_edit = 3, .edits = 1},
                             {.temperature = 0.01F, .first_edit = 4, .edits = 1}};
  EXPECT_EQ(Sampler(fast(), logits, 6, edits).draw(settings), (Tokens{5, 4100, 8999, 4100, 5, 77}));
}

TEST_P(Sampling, EveryTokenMayHaveAnEdit) {
  std::vector<LogitEdit> edits;
  for (Token token = 4999; token >= 0; --token) edits.push_back({token, token == 4321 ? 0 : -kInfinity});
  const Settings settings = at_positions({.temperature = 1, .edits = 5000}, 2);
  EXPECT_EQ(Sampler(fast(), random_values(1, 5000, 6), 2, edits).draw(settings), Tokens(2, 4321));
}

void append_mask(std::vector<uint32_t>& masks, int width, const auto& allows) {
  const size_t start = masks.size();
  masks.resize(start + mask_words(width));
  for (Token token = 0; token < width; ++token)
    masks[start + token / 32] |= uint32_t{allows(token)} << (token % 32);
}

TEST_P(Sampling, AMaskedRowDrawsAsIfItHadOnlyTheAllowedTokens) {
  const Values logits = random_values(1, 9001, 11);
  for (const int stride : {2, 33, 1500}) {  // from half of each group to most groups empty
    const auto allows = [&](Token token) { return token % stride == 1; };
    std::vector<uint32_t> masks;
    append_mask(masks, logits.width, [](Token /*token*/) { return false; });
    append_mask(masks, logits.width, allows);
    Values kept = logits;
    for (Token token = 0; token < logits.width; ++token)
      kept.data[token] = allows(token) ? kept.data[token] : -kInfinity;
    const SortedRow sorted(kept);
    Sampler sampler(fast(), logits, 4);
    sampler.op.masks = fast().upload(masks);
    EXPECT_EQ(sampler.draw({{.mask = 1}, {}}), (Tokens{sorted.token(0), SortedRow(logits).token(0)}));
    for (const RowSampling& filter : {RowSampling{.temperature = 1.5F, .mask = 1},
                                      RowSampling{.temperature = 1, .top_k = 20, .top_p = 0.9F, .mask = 1},
                                      RowSampling{.temperature = 2, .min_p = 0.2F, .mask = 1}}) {
      const Settings settings = at_positions(filter, 24);
      sorted.expect_draws(settings, sampler.draw(settings));
    }
  }
}

TEST_P(Sampling, AMaskOutranksTheEdits) {
  Values logits = random_values(1, 5000, 12);
  logits.data[4998] = kNan;
  std::vector<uint32_t> masks;
  append_mask(masks, logits.width, [](Token token) { return token == 4200 || token == 4998; });
  append_mask(masks, logits.width, [](Token token) { return token == 4998; });
  Sampler sampler(fast(), logits, 3, {{.token = 4200, .bias = -kInfinity}, {.token = 7, .bias = kInfinity}});
  sampler.op.masks = fast().upload(masks);
  const Settings settings = {{.edits = 2, .mask = 0},
                             {.temperature = 1, .edits = 2, .mask = 0},
                             {.temperature = 1, .top_k = 5, .mask = 1}};
  EXPECT_EQ(sampler.draw(settings), (Tokens{4200, 4200, 4998}));
}

TEST_P(Sampling, StopsAtTheLastCandidate) {
  constexpr int kCandidates = 129;
  Values logits = random_values(1, 300, 7);
  std::fill(logits.data.begin() + kCandidates, logits.data.end(), 50);
  logits.data[kCandidates - 1] = 4;
  const SortedRow sorted(logits.columns(0, kCandidates));
  Sampler sampler(fast(), logits, 4, {{.token = kCandidates, .bias = 100}});
  sampler.op.candidates = kCandidates;
  EXPECT_EQ(sampler.draw({{.edits = 1}}), Tokens{kCandidates - 1});
  const Settings settings = at_positions({.temperature = 1, .edits = 1}, 4);
  sorted.expect_draws(settings, sampler.draw(settings));
}

TEST_P(Sampling, ARecordingServesMixedRowsAndPadding) {
  constexpr int kRows = std::size(kFilters);
  Rig& rig = fast();
  const Values logits = random_values(kRows + 2, 1000, 8, 3);
  const StepView step = rig.step(RowClass::Reply, kRows, 2);
  auto* rows = rig.array<RowSampling>(step.rows);
  const SampleOp op{rig.float_rows(logits), logits.width, rows, nullptr, rig.array<Token>(step.rows)};
  const StepLimits limits{.reply_rows = step.rows, .sequences = step.rows};
  rig.set_scratch(rig.backend().sampling_scratch_bytes(logits.width, limits), limits);
  const auto recording = rig.backend().record([&] { rig.backend().sample(step, op); });

  Settings settings(std::begin(kFilters), std::end(kFilters));
  for (int replay = 0; replay < 2; ++replay) {
    std::ranges::reverse(settings);
    rig.write(rows, settings);
    rig.write(op.logits, logits);
    recording->replay();
    const Tokens tokens = rig.download(op.tokens, kRows);
    for (int row = 0; row < kRows; ++row)
      SortedRow(logits.slice(row, 1)).expect_draws({settings[row]}, {tokens[row]});
  }
}

TEST_P(Sampling, RealFrequenciesFitTheFilteredDistribution) {
  constexpr int kDraws = 32 * kMaxReplyRows;
  const Values logits = random_values(1, 200, 9);
  const RowSampling filter{.temperature = 0.8F, .top_k = 40, .top_p = 0.9F, .min_p = 0.02F};
  const Tokens tokens = Sampler(fast(), logits, kMaxReplyRows).draw(at_positions(filter, kDraws));

  const SortedRow sorted(logits);
  const std::vector<double> running = sorted.running_weights(filter);
  double chi_square = 0;
  double seen = 0;
  for (size_t rank = 0; rank < running.size(); ++rank) {
    const double expected = kDraws * (running[rank] - (rank > 0 ? running[rank - 1] : 0)) / running.back();
    const auto count = static_cast<double>(std::ranges::count(tokens, sorted.token(rank)));
    chi_square += (count - expected) * (count - expected) / expected;
    seen += count;
  }
  EXPECT_EQ(seen, kDraws);
  const auto freedom = static_cast<double>(running.size() - 1);
  EXPECT_GT(freedom, 20);
  EXPECT_LT(chi_square, freedom + 4 * std::sqrt(2 * freedom));
}

}  // namespace
}  // namespace bellows::test
