// The residual ops of every backend, the exact one included, against their formulas in double precision.

#include <algorithm>
#include <array>
#include <cmath>
#include <valarray>
#include <vector>

#include "backend/harness/op_test.h"

namespace bellows::test {
namespace {

constexpr int kStreams = ResidualShape::kHyperStreams;
constexpr int kCoefficients = ResidualShape::kHyperCoefficients;
constexpr float kEps = 1e-6F;
constexpr int kSmallWidths[] = {64, 128, 576};
constexpr StepLimits kLimits{.prompt_rows = 203, .reply_rows = kMaxReplyRows, .sequences = kMaxReplyRows};

enum class Place : uint8_t { First, Middle, Last };

struct Variant {
  int streams = 1;
  Place place = Place::Middle;
  bool engram = false;

  [[nodiscard]] bool hyper() const { return streams > 1; }
  [[nodiscard]] bool has_next() const { return hyper() && place != Place::Last; }
};

constexpr Variant kVariants[] = {{kStreams, Place::First}, {kStreams, Place::Middle},
                                 {kStreams, Place::Last},  {kStreams, Place::Middle, true},
                                 {1, Place::First},        {kStreams, Place::Last, true},
                                 {1, Place::Middle},       {1, Place::Middle, true}};

/// Everything that the two ops can read.
struct Inputs {
  Inputs(int rows, int row_width)
      : width(row_width),
        streams(random_values(rows, kStreams * width, 1)),
        coefficients(random_values(rows, kCoefficients, 2, 1.5F)),
        input(random_values(rows, width, 3)),
        embeddings(random_values(rows, width, 4)),
        mixer_out(random_values(rows, width, 5)),
        feed_forward_out(random_values(rows, width, 6)),
        engram_value(random_values(rows, width, 7)) {}

  [[nodiscard]] Inputs slice(int first, int rows) const {
    Inputs part = *this;
    for (Values* values : part.activations()) *values = values->slice(first, rows);
    return part;
  }

  std::vector<Values*> activations() {
    return {&streams, &input, &embeddings, &mixer_out, &feed_forward_out, &engram_value, &coefficients};
  }

  int width;
  Values streams, coefficients, input, embeddings, mixer_out, feed_forward_out, engram_value;

  float unit = 1 / std::sqrt(static_cast<float>(width));
  Values gain = random_values(1, width, 8, 0.3F, 1);
  Values dynamic = random_values(kCoefficients, width, 9, 0.3F * unit);
  Values base = random_values(1, kCoefficients, 10, 0.3F, 0.5F);
  Values engram_weight = random_values(1, width, 11, unit);
  float engram_bias = -0.7F;
};

/// Empty where the variant has no such thing.
struct Results {
  Values streams, coefficients, input, out;
};

using Vector = std::valarray<double>;

Vector row_of(const Values& values, int row) {
  Vector vector(values.width);
  std::ranges::copy(values.row(row), std::begin(vector));
  return vector;
}

void append(Values& values, const Vector& row) {
  values.append({1, static_cast<int>(row.size()), {std::begin(row), std::end(row)}});
}

Vector normed(const Vector& x) { return x / std::sqrt((x * x).sum() / static_cast<double>(x.size()) + kEps); }

Vector sinkhorn(const Vector& logits) {
  Vector mix = std::exp(logits - logits.max());
  const auto normalise = [&](std::slice line) {
    mix[line] /= Vector(std::max(Vector(mix[line]).sum(), 1e-9), kStreams);
  };
  for (int round = 0; round < kRealResidual.sinkhorn_rounds; ++round) {
    for (size_t i = 0; i < kStreams; ++i) normalise({i * kStreams, kStreams, 1});
    for (size_t j = 0; j < kStreams; ++j) normalise({j, kStreams, kStreams});
  }
  return mix;
}

Vector layer_change(const Inputs& in, const Variant& variant, int row) {
  Vector change = row_of(in.mixer_out, row) + row_of(in.feed_forward_out, row);
  if (!variant.engram) return change;
  const double logit =
      (row_of(in.engram_weight, 0) * (row_of(in.input, row) + change)).sum() + in.engram_bias;
  return change + row_of(in.engram_value, row) / (1 + std::exp(-logit));
}

/// Appends the row's streams and coefficients, and returns the next layer's input.
Vector hyper_formula(const Inputs& in, const Variant& variant, int row, Results& results) {
  std::vector<Vector> streams(kStreams, row_of(in.embeddings, row));
  if (variant.place != Place::First) {
    const Values old = in.streams.slice(row, 1).reshaped(in.width);
    const Vector c = row_of(in.coefficients, row);
    const Vector mix = sinkhorn(c[std::slice(8, 16, 1)]);
    for (int i = 0; i < kStreams; ++i) {
      streams[i] = c[4 + i] * layer_change(in, variant, row);
      for (int j = 0; j < kStreams; ++j) streams[i] += mix[4 * i + j] * row_of(old, j);
    }
  }
  for (const Vector& stream : streams) append(results.streams, stream);
  if (!variant.has_next()) return streams[0];

  const Vector mean = normed((streams[0] + streams[1] + streams[2] + streams[3]) / 4.0);
  Vector c = row_of(in.base, 0);
  for (int i = 0; i < kCoefficients; ++i) c[i] += (row_of(in.dynamic, i) * mean).sum();
  append(results.coefficients, c);
  return c[0] * streams[0] + c[1] * streams[1] + c[2] * streams[2] + c[3] * streams[3];
}

Results boundary_formula(const Inputs& in, const Variant& variant) {
  Results results;
  for (int row = 0; row < in.input.rows; ++row) {
    Vector input = row_of(in.embeddings, row);
    if (variant.hyper()) {
      input = hyper_formula(in, variant, row, results);
    } else if (variant.place != Place::First) {
      input = row_of(in.input, row) + layer_change(in, variant, row);
    }
    append(results.input, input);
    append(results.out, normed(input) * row_of(in.gain, 0));
  }
  if (variant.hyper()) results.streams = results.streams.reshaped(kStreams * in.width);
  return results;
}

class ResidualOp : public OpTest {
 protected:
  /// Padding rows are NaN.
  FloatRows upload(const StepView& step, const Values& values) {
    const FloatRows rows = fast().float_rows(step.rows, values.width);
    fast().write(rows, values);
    return rows;
  }

  Values run_norm(const Inputs& in, bool addend, RowClass row_class, int padding = 0) {
    Rig& rig = fast();
    rig.set_scratch_for(ResidualShape{in.width, 1, 0, kEps}, kLimits);
    const StepView step = rig.step(row_class, in.input.rows, padding);
    const NormOp op{upload(step, in.input), addend ? upload(step, in.mixer_out) : FloatRows{},
                    rig.upload(in.gain.data), kEps, rig.operand(step.rows, in.width)};
    rig.backend().norm(step, op);
    EXPECT_TRUE(same_bits(rig.read(op.input, in.input.rows), in.input));
    return rig.read(op.out, in.input.rows);
  }

  Results run_boundary(const Inputs& in, const Variant& variant, RowClass row_class, int padding = 0) {
    Rig& rig = fast();
    const int rows = in.input.rows;
    const StepView step = rig.step(row_class, rows, padding);
    const bool first = variant.place == Place::First;
    const auto updated = [&](const Values& values) {
      return first ? rig.float_rows(step.rows, values.width) : upload(step, values);
    };
    BoundaryOp op{.shape = {in.width, variant.streams, kRealResidual.sinkhorn_rounds, kEps},
                  .streams = variant.hyper() ? updated(in.streams) : FloatRows{},
                  .coefficients = variant.hyper() ? updated(in.coefficients) : FloatRows{},
                  .input = updated(in.input),
                  .embeddings = first ? upload(step, in.embeddings) : FloatRows{},
                  .mixer_out = first ? FloatRows{} : upload(step, in.mixer_out),
                  .feed_forward_out = first ? FloatRows{} : upload(step, in.feed_forward_out),
                  .gain = rig.upload(in.gain.data),
                  .out = rig.operand(step.rows, in.width)};
    if (variant.engram) {
      op.engram = {upload(step, in.engram_value), rig.upload(in.engram_weight.data), in.engram_bias};
    }
    if (variant.has_next()) op.next = {rig.upload(in.dynamic.data), rig.upload(in.base.data)};
    rig.set_scratch_for(op.shape, kLimits);
    rig.backend().cross_boundary(step, op);
    return {variant.hyper() ? rig.read(op.streams, rows) : Values{},
            variant.has_next() ? rig.read(op.coefficients, rows) : Values{}, rig.read(op.input, rows),
            rig.read(op.out, rows)};
  }

  void expect_formulas(const Inputs& in) {
    for (const RowClass row_class : {RowClass::Reply, RowClass::Prompt}) {
      SCOPED_TRACE(testing::Message()
                   << "width " << in.width << ", row class " << static_cast<int>(row_class));
      for (const bool addend : {false, true}) expect_norm_formula(in, addend, row_class);
      for (const Variant& variant : kVariants) expect_boundary_formula(in, variant, row_class);
    }
  }

  void expect_boundary_formula(const Inputs& in, const Variant& variant, RowClass row_class) {
    SCOPED_TRACE(testing::Message() << variant.streams << " streams, place "
                                    << static_cast<int>(variant.place) << ", Engram " << variant.engram);
    const Results expected = boundary_formula(in, variant);
    const Results actual = run_boundary(in, variant, row_class);
    if (variant.hyper()) {
      EXPECT_TRUE(within(actual.streams, expected.streams, kFloat32));
    }
    if (variant.has_next()) {
      EXPECT_TRUE(within(actual.coefficients, expected.coefficients, kFloat32));
    }
    EXPECT_TRUE(within(actual.input, expected.input, kFloat32));
    EXPECT_TRUE(within(actual.out, expected.out, operand_tolerance()));
  }

  /// Each of `counts` is a step of the last rows.
  void expect_row_invariance(const Inputs& in, RowClass row_class, const std::vector<int>& counts) {
    const Variant variant{kStreams, Place::Middle, true};
    const Values all_normed = run_norm(in, true, row_class);
    const Results all = run_boundary(in, variant, row_class);
    for (const int rows : counts) {
      const int first = in.input.rows - rows;
      const int padding = row_class == RowClass::Reply ? rows % 4 : 0;
      const Inputs part = in.slice(first, rows);
      EXPECT_TRUE(same_bits(run_norm(part, true, row_class, padding), all_normed.slice(first, rows)));
      const Results some = run_boundary(part, variant, row_class, padding);
      for (const auto member : {&Results::streams, &Results::coefficients, &Results::input, &Results::out}) {
        EXPECT_TRUE(same_bits(some.*member, (all.*member).slice(first, rows)));
      }
    }
  }

 private:
  Tolerance operand_tolerance() {
    return fast().backend().operand_element_bytes() == 2 ? kBf16Result : kFloat32;
  }

  void expect_norm_formula(const Inputs& in, bool addend, RowClass row_class) {
    Values expected;
    for (int row = 0; row < in.input.rows; ++row) {
      Vector sum = row_of(in.input, row);
      if (addend) sum += row_of(in.mixer_out, row);
      append(expected, normed(sum) * row_of(in.gain, 0));
    }
    EXPECT_TRUE(within(run_norm(in, addend, row_class), expected, operand_tolerance()))
        << "addend " << addend;
  }
};

INSTANTIATE_TEST_SUITE_P(, ResidualOp, every_backend(), backend_name);

TEST_P(ResidualOp, EveryVariant) {
  for (const int width : kSmallWidths) expect_formulas(Inputs(5, width));
}

TEST_P(ResidualOp, EveryVariantAtRealWidth) { expect_formulas(Inputs(2, kRealWidth)); }

TEST_P(ResidualOp, Outliers) {
  Inputs in(3, 576);
  in.streams.at(0, 7) = in.input.at(0, 7) = in.embeddings.at(0, 7) = 1e5;
  in.feed_forward_out.at(1, 575) = in.mixer_out.at(2, 300) = -1e5;
  expect_formulas(in);
}

TEST_P(ResidualOp, ReadWeightsThatCancelAnOutlier) {
  Inputs in(3, 576);
  for (int row = 0; row < 3; ++row) in.embeddings.at(row, 7) = 1e5F + 1e4F * static_cast<float>(row);
  // These keep the layer's input exact in fp32, so that only its norm is at stake.
  in.embeddings = in.embeddings.rounded();
  in.dynamic = Values::filled(kCoefficients, in.width, 0);
  std::ranges::copy(std::vector{1.0F, -1.0F + 0x1p-12F, 0.0F, 0.0F}, in.base.data.begin());
  expect_boundary_formula(in, {kStreams, Place::First}, RowClass::Reply);
}

TEST_P(ResidualOp, RowsSoSmallThatEpsilonCounts) {
  Inputs in(3, 64);
  for (Values* values : in.activations()) {
    if (values == &in.coefficients) continue;
    for (float& value : values->data) value *= 5e-4F;
  }
  expect_formulas(in);
}

TEST_P(ResidualOp, MixLogitsThatOverflowOrVanish) {
  Inputs in(2, 64);
  for (int i = 8; i < kCoefficients; ++i) in.coefficients.at(0, i) += 200;
  // The sum of this row of the mix meets Sinkhorn's floor in every round.
  for (int i = 12; i < 16; ++i) in.coefficients.at(1, i) = -1000;
  expect_formulas(in);
}

TEST_P(ResidualOp, ReplyRowsHaveTheSameBitsAtEveryCount) {
  expect_row_invariance(Inputs(kMaxReplyRows, 128), RowClass::Reply, {1, 7, 8, 9, 17, 100, 128});
}

TEST_P(ResidualOp, PromptRowsHaveTheSameBitsHoweverTheyAreCut) {
  expect_row_invariance(Inputs(203, 128), RowClass::Prompt, {1, 11, 139});
}

TEST_P(ResidualOp, RowsOfRealWidthHaveTheSameBitsAtEveryCount) {
  expect_row_invariance(Inputs(kMaxReplyRows, kRealWidth), RowClass::Reply, {1, 9, 48});
  expect_row_invariance(Inputs(203, kRealWidth), RowClass::Prompt, {1, 75});
}

}  // namespace
}  // namespace bellows::test
