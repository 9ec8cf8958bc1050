#include <algorithm>
#include <random>

#include "backend/delta_rule_mixer.h"
#include "backend/harness/op_test.h"

namespace bellows::test {
namespace {

constexpr DeltaShape shape_of(int key_heads, int value_heads, int head_dim, int decay_rank) {
  return {key_heads, value_heads, head_dim, decay_rank, 1e-6F};
}

constexpr DeltaShape kTiny = shape_of(2, 4, 32, 16);
constexpr DeltaShape kTinyHeadDecay = shape_of(1, 3, 32, 0);
constexpr DeltaShape kWideHeads = shape_of(1, 2, 128, 128);
constexpr DeltaShape kShapes[] = {
    kTiny,      kTinyHeadDecay,        shape_of(1, 1, 32, 128), shape_of(1, 2, 64, 48),
    kWideHeads, shape_of(1, 1, 128, 0)};

std::string describe(const DeltaShape& shape) {
  return "heads of " + std::to_string(shape.head_dim) + ", decay rank " + std::to_string(shape.decay_rank);
}

/// Three conversations: prompts that start and end within chunks, drafts of which all, some or none are
/// committed, spans that only fold, and a sequence that begins with a reply.
DeltaProblem conversations(const DeltaShape& shape) { return {shape, {66, 34, 22}}; }

void converse(Mixer& mixer) {
  mixer.prompt({{0, 33}, {1, 1}});
  mixer.reply({{1, 2, 3}, {0, 8}, {2, 1, 1}}, {.rows = 3, .spans = 1});
  mixer.reply({{0, 1, 7}, {1, 0, 2}, {2, 0}});
  mixer.prompt({{1, 12}, {0, 0}, {2, 2}});
  mixer.prompt({{1, 17}, {2, 13}});
  mixer.reply({{0, 3}, {1, 1}, {2, 5, 1}}, {.rows = 6});
  mixer.prompt({{0, 20}, {2, 1}});
  mixer.reply({{0, 1}, {1, 1, 4}});
}

/// Sequence 0, whole, as one prompt or as replies of `rows` rows.
Values as_prompt(Rig& rig, const DeltaProblem& problem) {
  Mixer mixer(rig, problem, problem.projected[0].rows);
  mixer.prompt({{0, problem.projected[0].rows}});
  return mixer.outputs();
}

Values as_replies(Rig& rig, const DeltaProblem& problem, int rows = kMaxReplyRowsPerSequence) {
  Mixer mixer(rig, problem, 0, rows);
  for (int left = problem.projected[0].rows; left > 0; left -= rows) mixer.reply({{0, std::min(left, rows)}});
  return mixer.outputs();
}

TEST(ExactDeltaRule, FollowsTheFormulas) {
  for (const DeltaShape& shape : {kTiny, kTinyHeadDecay}) {
    const DeltaProblem problem = conversations(shape);
    Rig rig("exact");
    Mixer mixer(rig, problem, 64);
    converse(mixer);
    EXPECT_TRUE(within(mixer.outputs(), problem.outputs_by_formula(), kFloat32)) << describe(shape);
  }
}

class DeltaRule : public OpTest {
 protected:
  /// Plays the same steps on both backends, and compares all outputs and the final states.
  void expect_like_exact(const DeltaProblem& problem, int prompt_rows, void (*play)(Mixer&)) {
    SCOPED_TRACE(describe(problem.shape));
    Mixer actual(fast(), problem, prompt_rows);
    Mixer expected(exact(), problem, prompt_rows);
    play(actual);
    play(expected);
    EXPECT_TRUE(within(problem.ungated(actual.outputs()), problem.ungated(expected.outputs()), kBf16Chain));
    for (int sequence = 0; sequence < std::ssize(problem.projected); ++sequence) {
      EXPECT_TRUE(within(actual.state(sequence), expected.state(sequence), kBf16Chain)) << sequence;
    }
  }

  void expect_both_classes_like_exact(const DeltaProblem& problem) {
    SCOPED_TRACE(describe(problem.shape));
    const Values expected = problem.ungated(as_prompt(exact(), problem));
    EXPECT_TRUE(within(problem.ungated(as_prompt(fast(), problem)), expected, kBf16Chain));
    EXPECT_TRUE(within(problem.ungated(as_replies(fast(), problem)), expected, kBf16Result));
  }
};
INSTANTIATE_TEST_SUITE_P(, DeltaRule, fast_backends(), backend_name);

TEST_P(DeltaRule, PromptsAndRepliesMatchExact) {
  for (const DeltaShape& shape : kShapes) expect_both_classes_like_exact({shape, {37}});
}

TEST_P(DeltaRule, ConversationsMatchExact) {
  for (const DeltaShape& shape : kShapes) expect_like_exact(conversations(shape), 64, converse);
}

TEST_P(DeltaRule, RealConversationsMatchExact) {
  expect_like_exact(conversations(kRealDelta), 64, converse);
  expect_like_exact(conversations(shape_of(16, 32, 128, 0)), 64, converse);
}

TEST_P(DeltaRule, RealHeadsStayAccurateThroughALongPrompt) {
  expect_like_exact({kWideHeads, {2504, 300}}, 2800, [](Mixer& mixer) {
    mixer.prompt({{1, 300}, {0, 2500}});
    mixer.reply({{0, 4}});
  });
}

TEST_P(DeltaRule, ALargeStepKeepsTheBitsOfSmallOnes) {
  // Sequence 1 starts one row before the end of as many chunks as the GPU prepares at once.
  const DeltaProblem problem(shape_of(1, 1, 32, 16), {143 * 16, 64});
  Mixer large(fast(), problem, 2400);
  large.prompt({{1, 15}});
  large.prompt({{0, 143 * 16}, {1, 49}});
  Mixer small(fast(), problem, 2400);
  small.prompt({{1, 15}});
  small.prompt({{1, 49}});
  EXPECT_TRUE(same_bits(large.outputs(1), small.outputs(1)));
  EXPECT_TRUE(same_bits(large.state(1), small.state(1)));
}

TEST_P(DeltaRule, DecayHasNoLowerBound) {
  for (const DeltaShape& shape : {kTiny, kTinyHeadDecay, kWideHeads}) {
    DeltaProblem problem(shape, {40});
    constexpr float kBiases[] = {-100, 50, 1e4F, -3, 5};
    for (size_t i = 0; i < problem.decay_bias.data.size(); ++i) problem.decay_bias.data[i] = kBiases[i % 5];
    expect_both_classes_like_exact(problem);
  }
}

TEST_P(DeltaRule, OneTokenMayEraseWhatOthersKeep) {
  for (const DeltaShape& shape : {kTiny, kTinyHeadDecay}) {
    DeltaProblem problem(shape, {48});
    std::ranges::fill(problem.decay_bias.data, -12);
    for (const int position : {3, 16, 23, 24, 47})
      problem.projected[0].at(position, shape.decay_column()) = 0x1p20F;
    expect_both_classes_like_exact(problem);
  }
}

TEST_P(DeltaRule, RepeatedKeysOverwriteEachOther) {
  for (const float beta_input : {3.0F, 20.0F}) {
    DeltaProblem problem(kWideHeads, {64});
    std::ranges::fill(problem.decay_bias.data, -100);
    Values& rows = problem.projected[0];
    const int dim = problem.shape.head_dim;
    // Each query asks for that key, so each output is the last value, and all earlier ones must cancel.
    const int taps = dim * DeltaShape::kConvTaps;
    std::copy_n(&problem.conv.at(dim, 0), taps, &problem.conv.at(0, 0));
    for (int position = 0; position < rows.rows; ++position) {
      for (int column = 0; column < 2 * dim; ++column)
        rows.at(position, column) = rows.at(0, dim + column % dim);
      for (int head = 0; head < 2; ++head) rows.at(position, problem.shape.beta_column() + head) = beta_input;
    }
    expect_both_classes_like_exact(problem);
  }
}

TEST_P(DeltaRule, SurvivesOutliers) {
  for (const DeltaShape& shape : {kTiny, kTinyHeadDecay, kWideHeads}) {
    DeltaProblem problem(shape, {40});
    const int columns[] = {1,
                           shape.key_heads * shape.head_dim + 2,
                           shape.gate_column() - 3,
                           shape.gate_column(),
                           shape.decay_column(),
                           shape.beta_column()};
    const float outlier = Bf16::from(1e5F).value();
    int position = 0;
    for (const int column : columns) {
      problem.projected[0].at(position += 3, column) = outlier;
      problem.projected[0].at(position += 3, column) = -outlier;
    }
    expect_both_classes_like_exact(problem);
  }
}

TEST_P(DeltaRule, ReplyBitsDependOnlyOnTheSequence) {
  for (const DeltaShape& shape : {kTinyHeadDecay, shape_of(1, 2, 64, 48), kWideHeads}) {
    SCOPED_TRACE(describe(shape));
    constexpr int kLength = 20;
    const DeltaProblem problem(shape, {kLength, 200});
    Mixer alone(fast(), problem, 0, 1);
    for (int i = 0; i < kLength; ++i) alone.reply({{0, 1}});

    Mixer batched(fast(), problem, 0);
    std::mt19937 random(shape.head_dim);
    const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
    while (const int left = kLength - batched.outputs(0).rows) {
      const int rows = up_to(std::min(left, 8));
      batched.reply({{1, up_to(8)}, {0, rows, up_to(8 - rows)}}, {.rows = up_to(3), .spans = up_to(1)});
    }
    EXPECT_TRUE(same_bits(batched.outputs(0), alone.outputs(0)));
    EXPECT_TRUE(same_bits(batched.state(0), alone.state(0)));
  }
}

TEST_P(DeltaRule, RowsThatGatherInTheLogGiveTheBitsOfRowsStoredAtOnce) {
  const DeltaProblem problem(kWideHeads, {30});
  Mixer stored(fast(), problem, 8);
  Mixer gathered(fast(), problem, 8);
  // Every count of pending rows meets a rejected row, and then a prompt.
  for (int replies = 1; replies <= kMostGatheredRows + 1; ++replies) {
    for (int i = 0; i < replies; ++i) {
      stored.reply({{0, 1}});
      stored.reply({{0, 0}});
      gathered.reply({{0, 0, 1}});
      gathered.reply({{0, 1}});
    }
    for (Mixer* mixer : {&stored, &gathered}) mixer->prompt({{0, 3}});
  }
  EXPECT_TRUE(same_bits(gathered.outputs(), stored.outputs()));
  EXPECT_TRUE(same_bits(gathered.state(0), stored.state(0)));
}

TEST_P(DeltaRule, PromptBitsSurviveAlignedCutsAndNeighbours) {
  for (const DeltaShape& shape : {kTinyHeadDecay, kWideHeads}) {
    SCOPED_TRACE(describe(shape));
    const DeltaProblem problem(shape, {140, 30});
    Mixer whole(fast(), problem, 140);
    whole.prompt({{0, 5}});
    whole.prompt({{0, 135}});

    Mixer cut(fast(), problem, 140);
    cut.prompt({{1, 7}, {0, 5}});
    cut.prompt({{0, kPromptAlignment - 5}, {1, 2}});
    cut.prompt({{1, 21}, {0, kPromptAlignment}});
    cut.prompt({{0, 12}});
    EXPECT_TRUE(same_bits(cut.outputs(0), whole.outputs(0)));
    EXPECT_TRUE(same_bits(cut.state(0), whole.state(0)));
  }
}

TEST_P(DeltaRule, ARecordingServesAnyBatch) {
  const DeltaProblem problem(kWideHeads, {20, 20, 20});
  const std::vector<std::vector<Turn>> steps = {
      {}, {{0, 1}}, {{2, 8}, {0, 3, 5}, {1, 1, 2}}, {{1, 0}, {2, 2}}, {{0, 8}, {1, 8}, {2, 8}}};
  Mixer direct(fast(), problem, 0);
  for (const std::vector<Turn>& turns : steps) direct.reply(turns);
  Mixer recorded(fast(), problem, 0);
  for (const std::vector<Turn>& turns : steps) recorded.replay(turns);
  EXPECT_TRUE(same_bits(recorded.outputs(), direct.outputs()));
}

TEST_P(DeltaRule, ServesAFullBatch) {
  expect_like_exact({shape_of(1, 1, 32, 16), std::vector(64, 6)}, 64 * 3, [](Mixer& mixer) {
    std::vector<Turn> turns;
    for (int sequence = 63; sequence >= 0; --sequence) turns.push_back({sequence, 2});
    mixer.reply(turns);
    mixer.prompt(turns);
    mixer.reply(turns);
  });
}

TEST(CudaDeltaRule, RefusesShapesThatItCannotRun) {
  if (!cuda_device_present()) GTEST_SKIP() << "needs a GPU and a build with CUDA";
  const Rig rig("cuda");
  for (const DeltaShape& shape : {shape_of(1, 1, 96, 0), shape_of(1, 1, 64, 24), shape_of(1, 1, 64, 256)}) {
    EXPECT_THROW(static_cast<void>(rig.backend().scratch_bytes(shape, {})), Error) << describe(shape);
  }
}

}  // namespace
}  // namespace bellows::test
