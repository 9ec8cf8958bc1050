#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "backend/harness/op_test.h"
#include "checkpoint/blocks/blocks.h"

namespace bellows::test {
namespace {

constexpr WeightFormat kInt8{8, 0};
constexpr WeightFormat kBf16{16, 0};
constexpr WeightFormat kQ40 = block_type(DType::Q4_0).format;
constexpr WeightFormat kQ50 = block_type(DType::Q5_0).format;
constexpr WeightFormat kQ80 = block_type(DType::Q8_0).format;
constexpr WeightFormat kQ2K = block_type(DType::Q2_K).format;
constexpr WeightFormat kQ4K = block_type(DType::Q4_K).format;
constexpr WeightFormat kQ6K = block_type(DType::Q6_K).format;
constexpr StepLimits kLimits{.prompt_rows = 600, .reply_rows = kMaxReplyRows, .sequences = kMaxReplyRows};
constexpr RowClass kRowClasses[] = {RowClass::Reply, RowClass::Prompt};

struct Part {
  WeightFormat format;
  int rows = 0;
};

LinearSpec plain(int input_width, const std::vector<Part>& parts) {
  LinearSpec spec;
  for (const Part& part : parts) {
    spec.matrices.push_back(random_matrix(part.format, part.rows, input_width, 100 + spec.matrices.size()));
  }
  return spec;
}

LinearSpec gated(int input_width, int rows, WeightFormat gate, WeightFormat up) {
  LinearSpec spec = plain(input_width, {{gate, rows}, {up, rows}});
  spec.gated = true;
  return spec;
}

/// Every width of code, in parts that end off any tile's edge.
LinearSpec mixture(int input_width) {
  return plain(input_width, {{{3, 64}, 257}, {kBf16, 6}, {{2, 64}, 48}, {kInt8, 35}, {{4, 64}, 100}});
}

/// Every block format beside others, in parts that end off any tile's edge.
LinearSpec block_mixture(int input_width) {
  std::vector<Part> parts{{kBf16, 6}, {{3, 64}, 9}, {kInt8, 5}};
  for (const BlockType& type : kBlockTypes) parts.push_back({type.format, 29 + type.format.bits});
  return plain(input_width, parts);
}

Values inputs(int rows, const LinearSpec& spec) {
  return random_values(rows, spec.input_width(), 1).rounded();
}

/// A spec, loaded on a rig.
class Product {
 public:
  Product(Rig& rig, LinearSpec spec) : rig_(rig), spec_(std::move(spec)), linear_(rig.load(spec_)) {
    rig.set_scratch_for(spec_, kLimits);
  }

  /// The padding rows of the input are NaN.
  Values operator()(RowClass row_class, const Values& input, int padding = 0) const {
    const StepView step = rig_.step(row_class, input.rows, padding);
    const Operand operand = rig_.operand(step.rows, input.width);
    rig_.write(operand, input);
    if (spec_.gated) {
      const Operand out = rig_.operand(step.rows, spec_.output_width());
      rig_.backend().project_gated(step, linear_, operand, out);
      return rig_.read(out, input.rows);
    }
    const FloatRows out = rig_.float_rows(step.rows, spec_.output_width());
    rig_.backend().project(step, linear_, operand, out);
    return rig_.read(out, input.rows);
  }

 private:
  Rig& rig_;
  LinearSpec spec_;
  const Linear& linear_;
};

class LinearOp : public OpTest {
 protected:
  /// A GPU rounds weights to bf16 for prompt rows, and gated results always.
  static Tolerance tolerance(const LinearSpec& spec, RowClass row_class) {
    if (on_cuda() && row_class == RowClass::Prompt) return spec.gated ? kBf16Chain : kBf16Sum;
    return spec.gated ? kBf16Sum : kFineSum;
  }

  void expect_match(const LinearSpec& spec, const Values& input) {
    const Values expected = Product(exact(), spec)(RowClass::Prompt, input);
    const Product product(fast(), spec);
    for (const RowClass row_class : kRowClasses) {
      const bool reply = row_class == RowClass::Reply;
      if (!reply && !spec.prompt_rows) continue;
      const int rows = reply ? std::min(input.rows, kMaxReplyRows) : input.rows;
      // A few numbers say little about the size of their row, so narrow rows are judged together.
      const int width = expected.width < 32 ? rows * expected.width : expected.width;
      EXPECT_TRUE(within(product(row_class, input.slice(0, rows)).reshaped(width),
                         expected.slice(0, rows).reshaped(width), tolerance(spec, row_class)))
          << (reply ? "reply" : "prompt") << " rows of " << input.width << ", "
          << label(spec.matrices.front().format()) << " to " << label(spec.matrices.back().format());
    }
    EXPECT_TRUE(within(product(RowClass::Reply, input.slice(0, 1)), expected.slice(0, 1),
                       tolerance(spec, RowClass::Reply)));
  }

  void expect_match(const LinearSpec& spec, int rows = 11) { expect_match(spec, inputs(rows, spec)); }

  /// A few cores take a few rows.
  static int real_rows() { return on_cuda() ? 150 : 3; }
};

INSTANTIATE_TEST_SUITE_P(, LinearOp, fast_backends(), backend_name);

TEST_P(LinearOp, EveryFormat) {
  for (const WeightFormat format : kEveryFormat) expect_match(plain(384, {{format, 96}}));
}

TEST_P(LinearOp, EveryFormatGated) {
  for (const WeightFormat format : kEveryFormat) expect_match(gated(256, 128, format, format));
}

TEST_P(LinearOp, AllFormatsInOneSpec) {
  std::vector<Part> parts;
  for (const WeightFormat format : kEveryFormat) parts.push_back({format, 40 + 8 * format.bits});
  expect_match(plain(256, parts));
}

TEST_P(LinearOp, GateAndUpInDifferentFormats) {
  expect_match(gated(640, 320, {2, 128}, {4, 64}));
  expect_match(gated(128, 576, {3, 64}, kBf16));
  expect_match(gated(128, 72, kInt8, {3, 128}));
}

TEST_P(LinearOp, OddOutputWidths) {
  for (const int rows : {4, 6, 48, 257}) {
    for (const WeightFormat format : {WeightFormat{3, 128}, kInt8, kBf16})
      expect_match(plain(128, {{format, rows}}));
  }
  expect_match(plain(128, {{{4, 64}, 4}, {kBf16, 6}, {{2, 128}, 257}, {kInt8, 1}, {{3, 64}, 48}}));
}

TEST_P(LinearOp, InputWidthsThatAreMultiplesOf64) {
  for (const int width : {64, 192, 576, 1536}) {
    expect_match(mixture(width));
    expect_match(gated(width, 64, {3, 64}, {2, 64}));
  }
}

TEST_P(LinearOp, UnpackedInputWidthsThatAreMultiplesOf8) {
  for (const int width : {8, 40, 72, 200}) {
    expect_match(plain(width, {{kBf16, 48}, {kInt8, 33}}));
    expect_match(gated(width, 40, kInt8, kBf16));
  }
}

TEST_P(LinearOp, EveryBlockFormat) {
  for (const BlockType& type : kBlockTypes) {
    expect_match(plain(512, {{type.format, 257}}));
    expect_match(gated(256, 72, type.format, type.format));
  }
}

// With one input that is not zero, a result is one weight, so a mismatch names its row and column.
TEST_P(LinearOp, BlockFormatsHaveEachWeightInItsPlace) {
  constexpr int kWidth = 256;
  for (const BlockType& type : kBlockTypes) {
    const LinearSpec spec = plain(kWidth, {{type.format, 36}});
    const Product product(fast(), spec);
    const Product reference(exact(), spec);
    for (int first = 0; first < kWidth; first += kMaxReplyRows) {
      Values input = Values::filled(kMaxReplyRows, kWidth, 0);
      for (int row = 0; row < input.rows; ++row) input.at(row, first + row) = 1;
      EXPECT_TRUE(within(product(RowClass::Reply, input), reference(RowClass::Reply, input), kFineSum))
          << label(type.format) << " from column " << first;
    }
  }
}

TEST_P(LinearOp, BlockFormatsBesideAllOthers) {
  expect_match(block_mixture(768));
  std::vector<Part> parts{{kQ4K, 40}};
  for (const WeightFormat format : kEveryFormat) parts.push_back({format, 33});
  expect_match(plain(256, parts));
  expect_match(gated(512, 264, kQ4K, kQ6K));
  expect_match(gated(256, 40, kBf16, kQ2K));
}

TEST_P(LinearOp, BlockInputWidthsThatAreMultiplesOf32) {
  for (const int width : {32, 96, 160, 576}) {
    expect_match(plain(width, {{kQ40, 33}, {kQ50, 1}, {kQ80, 48}, {kBf16, 6}}));
    expect_match(gated(width, 40, kQ40, kQ80));
  }
}

TEST_P(LinearOp, BlockFormatsWhoseColumnsMovedInHalfSpans) {
  LinearSpec spec;
  for (const BlockType& type : kBlockTypes)
    spec.matrices.push_back(random_matrix(type.format, 36, 512, 1).with_column_runs(std::array{3, 0, 2, 1}));
  expect_match(spec);
}

TEST_P(LinearOp, Outliers) {
  for (const LinearSpec& spec :
       {mixture(576), gated(576, 128, {4, 64}, {3, 64}), block_mixture(768), gated(768, 128, kQ4K, kQ6K)}) {
    Values input = inputs(12, spec);
    for (int row = 0; row < input.rows; row += 2) {
      input.at(row, 47 * row) = 1e5;
      input.at(row, 575 - row) = -1e5;
    }
    expect_match(spec, input.rounded());
  }
}

TEST_P(LinearOp, RowsOfAnyMagnitude) {
  for (const LinearSpec& spec : {mixture(128), block_mixture(256)}) {
    Values input = inputs(5, spec);
    const float magnitudes[] = {1e5, 1e-12, 0, 1e12, 1};
    for (int row = 0; row < input.rows; ++row) {
      for (int column = 0; column < input.width; ++column) input.at(row, column) *= magnitudes[row];
    }
    expect_match(spec, input.rounded());
  }
}

TEST_P(LinearOp, ReplyRowsHaveTheSameBitsAtEveryCount) {
  for (const LinearSpec& spec :
       {mixture(576), plain(640, {{{2, 128}, 48}, {{3, 128}, 257}, {{4, 128}, 100}}),
        gated(384, 136, {3, 128}, {2, 64}), block_mixture(256), gated(512, 136, kQ4K, kQ6K)}) {
    Values input = inputs(kMaxReplyRows, spec);
    for (int row = 3; row < input.rows; row += 4) input.at(row, row) = 65536;
    expect_match(spec, input);
    const Product product(fast(), spec);
    const Values all = product(RowClass::Reply, input);
    for (const int rows : {1, 7, 8, 9, 16, 17, 48, 49, 96, 100, 128}) {
      const int first = input.rows - rows;  // so that each row changes its place too
      EXPECT_TRUE(same_bits(product(RowClass::Reply, input.slice(first, rows)), all.slice(first, rows)));
    }
    EXPECT_TRUE(same_bits(product(RowClass::Reply, input.slice(0, 3), /*padding=*/13), all.slice(0, 3)));
  }
}

TEST_P(LinearOp, PromptRowsHaveTheSameBitsHoweverTheyAreCut) {
  for (const LinearSpec& spec :
       {mixture(192), gated(128, 136, {4, 128}, {3, 64}), gated(256, 40, kQ4K, kQ6K)}) {
    const Values input = inputs(600, spec);
    expect_match(spec, input);
    const Product product(fast(), spec);
    const Values whole = product(RowClass::Prompt, input);
    int first = 0;
    for (const int rows : {1, 203, 64, 332}) {
      EXPECT_TRUE(same_bits(product(RowClass::Prompt, input.slice(first, rows)), whole.slice(first, rows)));
      first += rows;
    }
  }
}

// With 36 panels on 132 multiprocessors, each of these counts takes another of the wgmma product's tilings.
TEST_P(LinearOp, BlockFormatsHaveTheSameBitsInEveryTiling) {
  if (!on_cuda()) GTEST_SKIP() << "only a GPU has tilings";
  std::vector<Part> parts{{kBf16, 768}, {{3, 64}, 768}, {kInt8, 768}};
  for (const BlockType& type : kBlockTypes) parts.push_back({type.format, 768});
  const LinearSpec spec = plain(256, parts);
  const Values input = inputs(480, spec);
  expect_match(spec, input.slice(0, 32));
  const Product product(fast(), spec);
  const Values whole = product(RowClass::Prompt, input);
  for (const int rows : {32, 192, 384}) {
    for (const int first : {0, input.rows - rows})
      EXPECT_TRUE(same_bits(product(RowClass::Prompt, input.slice(first, rows)), whole.slice(first, rows)));
  }
}

TEST_P(LinearOp, RunningAgainGivesTheSameBits) {
  const LinearSpec spec = mixture(1536);
  const Values input = inputs(9, spec);
  const Product product(fast(), spec);
  for (const RowClass row_class : kRowClasses) {
    const Values first = product(row_class, input);
    EXPECT_TRUE(same_bits(product(row_class, input), first));
    fast().poison_scratch();
    EXPECT_TRUE(same_bits(product(row_class, input), first));
  }
}

void expect_replay_as_run(Rig& rig, const LinearSpec& up_spec, const LinearSpec& down_spec, int row_count) {
  const int width = up_spec.input_width();
  Backend& backend = rig.backend();
  const Linear& up = rig.load(up_spec);
  const Linear& down = rig.load(down_spec);
  rig.set_scratch(
      std::max(backend.scratch_bytes(up_spec, kLimits), backend.scratch_bytes(down_spec, kLimits)), kLimits);

  const StepView step = rig.step(RowClass::Reply, row_count, /*padding=*/3);
  const FloatRows rows = rig.float_rows(step.rows, width);
  const Operand hidden = rig.operand(step.rows, up_spec.output_width());
  const NormOp norm{.input = rows,
                    .gain = rig.upload(random_values(1, width, 2, 0.2F, 1).data),
                    .eps = 1e-6F,
                    .out = rig.operand(step.rows, width)};
  // Each op overwrites what an earlier one read, so one that starts too soon changes the result.
  const auto chain = [&] {
    for (int layer = 0; layer < 3; ++layer) {
      backend.norm(step, norm);
      backend.project_gated(step, up, norm.out, hidden);
      backend.project(step, down, hidden, rows);
    }
  };

  const Values untouched = random_values(row_count, width, 3);
  rig.write(rows, untouched);
  const std::unique_ptr<Recording> recording = backend.record(chain);
  EXPECT_TRUE(same_bits(rig.read(rows, row_count), untouched));
  for (const uint64_t seed : {4, 5}) {
    const Values input = random_values(row_count, width, seed);
    rig.write(rows, input);
    recording->replay();
    const Values replayed = rig.read(rows, row_count);
    rig.write(rows, input);
    chain();
    EXPECT_TRUE(same_bits(replayed, rig.read(rows, row_count)));
    EXPECT_FALSE(same_bits(replayed, input));
  }
}

TEST_P(LinearOp, ReplayingAChainEqualsRunningIt) {
  expect_replay_as_run(fast(), gated(256, 384, {3, 128}, {4, 64}), plain(384, {{{2, 64}, 256}}), 5);
  // A GPU takes many rows in several launches, which share their partial sums' memory.
  for (const int rows : {5, 101})
    expect_replay_as_run(fast(), gated(256, 512, kQ4K, kQ2K), plain(512, {{kQ6K, 256}}), rows);
}

TEST_P(LinearOp, RealDeltaInputs) {
  const LinearSpec spec = plain(kRealWidth, {{{3, 128}, kRealDelta.conv_width()},
                                             {{2, 64}, kRealDelta.output_width()},
                                             {{4, 128}, kRealDelta.decay_rank},
                                             {kBf16, kRealDelta.value_heads}});
  expect_match(spec, real_rows());
}

TEST_P(LinearOp, RealAttentionInputs) {
  expect_match(
      plain(kRealWidth, {{{2, 128}, 12288}, {{4, 64}, 1024}, {{3, 64}, 1024}, {kBf16, 512}, {kBf16, 128}}),
      real_rows());
}

TEST_P(LinearOp, RealMixerOutput) {
  expect_match(plain(kRealDelta.output_width(), {{{4, 128}, kRealWidth}}), real_rows());
}

TEST_P(LinearOp, RealGateAndUp) {
  expect_match(gated(kRealWidth, kRealFeedForward, {2, 128}, {3, 64}), real_rows());
}

TEST_P(LinearOp, RealDownHasTheSameBitsAtEveryCount) {
  const LinearSpec spec = plain(kRealFeedForward, {{{3, 128}, kRealWidth}});
  expect_match(spec, real_rows());
  const Product product(fast(), spec);
  const Values input = inputs(on_cuda() ? kMaxReplyRows : 17, spec);
  for (const RowClass row_class : kRowClasses) {
    const Values all = product(row_class, input);
    for (const int rows : {1, 9})
      EXPECT_TRUE(same_bits(product(row_class, input.slice(0, rows)), all.slice(0, rows)));
  }
}

TEST_P(LinearOp, RealAttentionInputsInBlocks) {
  expect_match(plain(kRealWidth, {{kQ4K, 12288}, {kQ4K, 1024}, {kQ6K, 1024}, {kBf16, 512}, {kBf16, 128}}),
               real_rows());
}

TEST_P(LinearOp, RealFeedForwardInBlocks) {
  if (!on_cuda()) GTEST_SKIP() << "on a CPU the attention inputs show as much, in a fifth of the time";
  expect_match(gated(kRealWidth, kRealFeedForward, kQ4K, kQ4K), real_rows());
  expect_match(plain(kRealFeedForward, {{kQ6K, kRealWidth}}), real_rows());
  expect_match(plain(kRealDelta.output_width(), {{kQ80, kRealWidth}}), real_rows());
}

TEST_P(LinearOp, RealHead) {
  if (!on_cuda()) GTEST_SKIP() << "1.3 billion weights take a few cores too long";
  for (const WeightFormat format : {kInt8, kQ80}) {
    LinearSpec spec = plain(kRealWidth, {{format, kRealVocabulary}});
    spec.prompt_rows = false;
    expect_match(spec, 9);
  }
}

// A record repeats its span's factors, and has whole bytes for multipliers and minima of 6 bits.
TEST(CudaFootprint, HoldsBlockFormatsAtNearlyTheirOwnWidth) {
  constexpr int kRows = 4096;
  constexpr double kBits[] = {8.5, 4.5, 5.5, 2.75, 3.625, 4.75, 6, 6.75, 4.375};
  const std::unique_ptr<Footprint> footprint = make_cuda_footprint();
  for (size_t i = 0; i < kBlockTypes.size(); ++i) {
    const WeightFormat format = kBlockTypes[i].format;
    const size_t bytes = footprint->weight_bytes(plain(kRealWidth, {{format, kRows}}));
    EXPECT_NEAR(8.0 * static_cast<double>(bytes) / kRows / kRealWidth, kBits[i], 0.01) << label(format);
  }
}

double product_in_double(const StoredMatrix& matrix, int row, std::span<const float> input) {
  std::vector<float> weights(matrix.cols());
  matrix.read_floats(row, weights);
  double sum = 0;
  for (size_t i = 0; i < weights.size(); ++i) sum += static_cast<double>(weights[i]) * input[i];
  return sum;
}

TEST(ExactLinear, IsTheFormula) {
  Rig rig("exact");
  for (const LinearSpec& spec :
       {mixture(192), plain(kRealFeedForward, {{{4, 128}, 33}}), plain(200, {{kInt8, 41}}),
        gated(128, 44, {3, 64}, kBf16), block_mixture(256)}) {
    const Values input = random_values(3, spec.input_width(), 1);
    Values expected = Values::filled(input.rows, spec.output_width(), 0);
    for (int row = 0; row < input.rows; ++row) {
      std::vector<double> sums;
      for (const StoredMatrix& matrix : spec.matrices) {
        for (int i = 0; i < matrix.rows(); ++i) sums.push_back(product_in_double(matrix, i, input.row(row)));
      }
      for (int i = 0; i < expected.width; ++i) {
        const double gate = spec.gated ? sums[expected.width + i] / (1 + std::exp(-sums[i])) : 1;
        expected.at(row, i) = static_cast<float>(sums[i] * gate);
      }
    }
    EXPECT_TRUE(within(Product(rig, spec)(RowClass::Reply, input), expected, kFloat32));
  }
  rig.check_guards();
}

}  // namespace
}  // namespace bellows::test
