#include <algorithm>

#include "backend/harness/op_test.h"

namespace bellows::test {
namespace {

constexpr StepLimits kLimits{.prompt_rows = 128, .reply_rows = kMaxReplyRows, .sequences = kMaxReplyRows};

struct Problem {
  Problem(int mixed_width, int width, int hidden_width, int rows)
      : mixer_out{{random_matrix({3, 64}, width, mixed_width, 1)}},
        gate_up{
            {random_matrix({2, 128}, hidden_width, width, 2), random_matrix({4, 64}, hidden_width, width, 3)},
            true},
        gain(random_values(1, width, 4, 0.2F, 1)),
        mixed(random_values(rows, mixed_width, 5).rounded()),
        residual(random_values(rows, width, 6)) {}

  LinearSpec mixer_out;
  LinearSpec gate_up;
  Values gain;
  Values mixed;
  Values residual;
  bool keeps_norm = false;
};

struct Results {
  Values mixer_out;
  Values hidden;
  Values normed;  // if it is kept
};

/// A problem, loaded on a rig.
class Loaded {
 public:
  Loaded(Rig& rig, const Problem& problem)
      : rig_(rig),
        problem_(problem),
        mixer_out_(rig.load(problem.mixer_out)),
        gate_up_(rig.load(problem.gate_up)) {
    const Backend& backend = rig.backend();
    const ResidualShape residual{.width = problem.residual.width};
    rig.set_scratch(
        std::max({backend.scratch_bytes(problem.mixer_out, kLimits),
                  backend.scratch_bytes(problem.gate_up, kLimits), backend.scratch_bytes(residual, kLimits)}),
        kLimits);
  }

  /// Runs the problem's last rows, beside padding rows of NaN.
  Results operator()(RowClass row_class, int rows, int padding = 0, bool recorded = false) const {
    const StepView step = rig_.step(row_class, rows, padding);
    const int width = problem_.residual.width;
    const HandOverOp op{.mixer_out = &mixer_out_,
                        .mixed = rig_.operand(step.rows, problem_.mixed.width),
                        .norm = {.input = rig_.float_rows(step.rows, width),
                                 .addend = rig_.float_rows(step.rows, width),
                                 .gain = rig_.upload(problem_.gain.data),
                                 .eps = 1e-6F,
                                 .out = rig_.operand(step.rows, width)},
                        .gate_up = &gate_up_,
                        .hidden = rig_.operand(step.rows, problem_.gate_up.output_width()),
                        .keeps_norm = problem_.keeps_norm};
    rig_.write(op.mixed, problem_.mixed.slice(problem_.mixed.rows - rows, rows));
    rig_.write(op.norm.input, problem_.residual.slice(problem_.mixed.rows - rows, rows));
    rig_.poison_scratch();
    const auto work = [&] { rig_.backend().hand_over(step, op); };
    if (recorded) {
      const std::unique_ptr<Recording> recording = rig_.backend().record(work);
      recording->replay();
      rig_.backend().synchronize();
    } else {
      work();
    }
    return {rig_.read(op.norm.addend, rows), rig_.read(op.hidden, rows), rig_.read(op.norm.out, rows)};
  }

 private:
  Rig& rig_;
  const Problem& problem_;
  const Linear& mixer_out_;
  const Linear& gate_up_;
};

class HandOver : public OpTest {
 protected:
  void expect_match(const Problem& problem) {
    SCOPED_TRACE(testing::Message() << "width " << problem.residual.width);
    const int rows = problem.mixed.rows;
    const Results expected = Loaded(exact(), problem)(RowClass::Prompt, rows);
    const Loaded loaded(fast(), problem);
    for (const RowClass row_class : {RowClass::Reply, RowClass::Prompt}) {
      const Results actual = loaded(row_class, rows);
      EXPECT_TRUE(
          within(actual.mixer_out, expected.mixer_out, row_class == RowClass::Reply ? kFineSum : kBf16Sum));
      EXPECT_TRUE(within(actual.hidden, expected.hidden, kBf16Chain));
    }
  }

  void expect_same_bits_at_every_count(const Problem& problem) {
    const Loaded loaded(fast(), problem);
    const Values all = loaded(RowClass::Reply, problem.mixed.rows).hidden;
    for (const int rows : {1, 7, 13, 30, 45, 61, 90}) {
      if (rows > all.rows) break;
      const Values some = loaded(RowClass::Reply, rows, rows % 4, /*recorded=*/true).hidden;
      EXPECT_TRUE(same_bits(some, all.slice(all.rows - rows, rows))) << rows << " rows";
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, HandOver, fast_backends(), backend_name);

TEST_P(HandOver, MatchesExact) {
  expect_match({512, 384, 640, 11});
  expect_match({256, 128, 128, 3});
  // A GPU runs these as three ops: the first for its width, the second since one block has the whole sum.
  expect_match({256, 256, 200, 5});
  expect_match({128, 256, 256, 5});
}

TEST_P(HandOver, EachRowHasItsOwnScale) {
  Problem problem(256, 384, 256, 4);
  problem.residual.at(0, 300) = 3e4F;
  for (int column = 0; column < problem.residual.width; ++column) {
    problem.residual.at(1, column) *= 1e6F;
    problem.residual.at(2, column) *= 1e-3F;  // so that eps counts
  }
  std::fill_n(&problem.mixed.at(2, 0), problem.mixed.width, 0);
  const Values expected = Loaded(exact(), problem)(RowClass::Reply, 4).hidden;
  EXPECT_TRUE(within(Loaded(fast(), problem)(RowClass::Reply, 4).hidden, expected, kBf16Chain));
}

TEST_P(HandOver, AKeptNormIsScaled) {
  Problem problem(256, 384, 256, 4);
  problem.keeps_norm = true;
  const Values expected = Loaded(exact(), problem)(RowClass::Reply, 4).normed;
  EXPECT_TRUE(within(Loaded(fast(), problem)(RowClass::Reply, 4).normed, expected, kBf16Chain));
}

TEST_P(HandOver, ReplyRowsHaveTheSameBitsAtEveryCount) {
  expect_same_bits_at_every_count({256, 384, 256, kMaxReplyRows});
}

TEST_P(HandOver, RealWidthsMatchExactAndKeepTheirBits) {
  const Problem problem(kRealDelta.output_width(), kRealWidth, kRealFeedForward, on_cuda() ? 48 : 2);
  expect_match(problem);
  expect_same_bits_at_every_count(problem);
}

}  // namespace
}  // namespace bellows::test
