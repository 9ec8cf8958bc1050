// Only at full size do a recorded step's kernels overlap as they do in service.

#include <deque>
#include <thread>

#include "arch/read_model.h"
#include "arch/synthetic/synthetic.h"
#include "backend/cuda/cuda_backend.h"
#include "forward/loaded_model.h"

namespace bellows::test {
namespace {

constexpr int kEach = kMaxReplyRowsPerSequence;
constexpr int kSequences = kMaxReplyRows / kEach;

class FullSizeInvariance : public testing::Test {
 protected:
  void SetUp() override {
    if (!cuda_device_present()) GTEST_SKIP() << "needs a GPU and a build with CUDA";
  }

  static size_t free_bytes() {
    WorkerPool workers(1);
    return make_backend("cuda", workers)->memory().free;
  }

  static LoadedModel load(const LoadedModel::Options& options) {
    return {"cuda", read_model(synthetic::make_checkpoint("volundr-32b-mixed")), options,
            static_cast<int>(std::thread::hardware_concurrency())};
  }
};

TEST_F(FullSizeInvariance, LogitsAt32KHaveTheSameBitsAt1And8And48And128Rows) {
  constexpr int kDepth = 32768;
  constexpr int kPromptRows = 2048;
  if (free_bytes() < 23 * kGiB) GTEST_SKIP() << "needs 23 GiB of GPU memory";
  LoadedModel model = load({.plan = {.context = kDepth + kEach,
                                     .sequences = kSequences,
                                     .prompt_rows = kPromptRows,
                                     .reply_rows_per_sequence = kEach},
                            .host_frames = 2000});
  const std::vector<Token> text = random_tokens(kDepth + kEach, model->vocabulary(), 1);
  const std::span<const Token> reply = std::span(text).last(kEach);
  auto first = std::make_unique<Sequence>(model->pool());
  while (first->position() < kDepth) {
    Batch batch{.row_class = RowClass::Prompt};
    batch.add(*first, std::span(text).subspan(first->position(), kPromptRows));
    model->run(batch);
    first->commit(kPromptRows);
  }
  const auto point = model->save(*first);
  ASSERT_NE(point, nullptr);
  const std::vector<float> expected = model.feed(*first, RowClass::Reply, reply, 1);
  first.reset();

  for (const int members : {1, 6, kSequences}) {
    std::vector<std::unique_ptr<Sequence>> sequences;
    Batch batch;
    for (int index = 1; index <= members; ++index) {
      ASSERT_NE(sequences.emplace_back(model->restore(point)), nullptr);
      const std::vector<Token> other = random_tokens(kEach, model->vocabulary(), index);
      batch.add(*sequences.back(), index == members ? reply : other);
    }
    EXPECT_TRUE(same_bits(model.logits_of(batch).back(), expected)) << members * kEach << " rows";
  }
}

TEST_F(FullSizeInvariance, AStepHasTheSameBitsEveryTime) {
  constexpr int kRepeats = 20;
  constexpr int kMostMembers = 6;
  if (free_bytes() < 14 * kGiB) GTEST_SKIP() << "needs 14 GiB of GPU memory";
  LoadedModel model = load({.plan = {.context = kPromptAlignment,
                                     .sequences = kMostMembers,
                                     .prompt_rows = kPromptAlignment,
                                     .reply_rows_per_sequence = kEach}});
  const std::vector<Token> reply = random_tokens(kEach, model->vocabulary(), 1);
  std::deque<Sequence> sequences;
  for (int index = 0; index < kMostMembers; ++index) sequences.emplace_back(model->pool());

  const auto last_logits = [&](int members, int rows) {
    Batch batch;
    for (int index = 0; index < members; ++index) batch.add(sequences[index], std::span(reply).first(rows));
    model->run(batch);
    std::vector<float> logits(model->vocabulary());
    model->read_logits(members * rows - 1, logits);
    for (int index = 0; index < members; ++index) sequences[index].commit(0);
    return logits;
  };
  for (const auto& [members, rows] : {std::pair{1, 1}, {1, kEach}, {2, kEach}, {kMostMembers, kEach}}) {
    const std::vector<float> first = last_logits(members, rows);
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      ASSERT_TRUE(same_bits(last_logits(members, rows), first)) << members * rows << " rows";
    }
  }
}

}  // namespace
}  // namespace bellows::test
