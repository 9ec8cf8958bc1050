// A row's bits depend on its own sequence's history, and on nothing else.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "forward/loaded_model.h"
#include "support/test_data.h"

namespace bellows::test {
namespace {

constexpr int kVocabulary = 512;
constexpr int kChunk = 256;
/// With the case's window of 128 and its 16 blocks of 4, top-k starts to drop blocks here.
constexpr int kFirstSelection = 195;

using Logits = std::vector<float>;

std::span<const float> rows_of(const Logits& logits, size_t first, size_t count) {
  return std::span(logits).subspan(first * kVocabulary, count * kVocabulary);
}

class Invariance : public OnEachBackend {
 protected:
  static LoadedModel load(int sequences) {
    const PlanOptions plan{
        .context = 512, .sequences = sequences, .prompt_rows = kChunk, .reply_rows_per_sequence = 8};
    return {GetParam(), data_path("golden/real-heads-mixed"), {.plan = plan}};
  }

  /// The logits of `reply`, decoded a row at a time after `prompt`.
  static Logits decode_alone(LoadedModel& model, std::span<const Token> prompt,
                             std::span<const Token> reply) {
    Sequence sequence(model->pool());
    model.feed(sequence, RowClass::Prompt, prompt, kChunk);
    return model.feed(sequence, RowClass::Reply, reply, 1);
  }
};

INSTANTIATE_TEST_SUITE_P(, Invariance, model_backends(), name_of_backend);
INSTANTIATE_TEST_SUITE_P(Split, Invariance, split_backends(), name_of_backend);

TEST_P(Invariance, RejectedRowsLeaveNoTrace) {
  LoadedModel model = load(1);
  // Long enough that blocks which held rejected rows leave the window and are read.
  const std::vector<Token> prompt = random_tokens(50, kVocabulary, 1);
  const std::vector<Token> reply = random_tokens(180, kVocabulary, 2);
  const Logits expected = decode_alone(model, prompt, reply);

  Sequence sequence(model->pool());
  model.feed(sequence, RowClass::Prompt, prompt, kChunk);
  std::mt19937 random(3);
  for (size_t done = 0; done < reply.size();) {
    std::vector<Token> draft = random_tokens(1 + static_cast<int>(random() % 8), kVocabulary, random());
    const size_t accepted = std::min(random() % (draft.size() + 1), reply.size() - done);
    std::copy_n(&reply[done], accepted, draft.begin());
    Batch batch;
    batch.add(sequence, draft);
    const Logits logits = model.logits_of(batch).front();
    sequence.commit(static_cast<int>(accepted));
    if (accepted == 0) continue;
    ASSERT_TRUE(same_bits(rows_of(logits, 0, accepted), rows_of(expected, done, accepted)))
        << "from row " << done;
    done += accepted;
  }
}

TEST_P(Invariance, ReplyRowsAreTheSameInAnyBatch) {
  constexpr int kSequences = 16;
  constexpr std::array kPromptLengths{0, 63, 125, kFirstSelection - 3, 1, 2, 7, 20};
  // The sequences in each step, and the rows of each: every size that a step is padded to, and some between.
  constexpr std::array<std::pair<int, int>, 9> kShapes{
      {{16, 8}, {2, 1}, {3, 1}, {5, 1}, {16, 1}, {9, 3}, {16, 3}, {13, 4}, {16, 6}}};
  LoadedModel model = load(kSequences);
  const std::vector<Token> reply = random_tokens(28, kVocabulary, 4);
  const auto prompt_of = [&](size_t index) {
    return random_tokens(kPromptLengths[index % kPromptLengths.size()], kVocabulary,
                         index % kPromptLengths.size());
  };
  std::vector<Logits> expected(kPromptLengths.size());
  for (size_t index = 0; index < expected.size(); ++index)
    expected[index] = decode_alone(model, prompt_of(index), reply);

  std::deque<Sequence> sequences;
  for (int index = 0; index < kSequences; ++index) {
    model.feed(sequences.emplace_back(model->pool()), RowClass::Prompt, prompt_of(index), kChunk);
  }
  std::array<size_t, kSequences> done{};
  for (const auto& [members, rows] : kShapes) {
    Batch batch;
    for (int index = 0; index < members; ++index)
      batch.add(sequences[index], std::span(reply).subspan(done[index], rows));
    const std::vector<Logits> logits = model.logits_of(batch);
    for (int index = 0; index < members; ++index) {
      ASSERT_TRUE(same_bits(logits[index], rows_of(expected[index % expected.size()], done[index], rows)))
          << "sequence " << index << " of " << members << ", " << rows << " rows each";
      sequences[index].commit(rows);
      done[index] += rows;
    }
  }
}

TEST_P(Invariance, PromptRowsAreTheSameHoweverTheyAreCutAndShared) {
  LoadedModel model = load(2);
  const std::vector<Token> prompt = random_tokens(300, kVocabulary, 5);
  const auto alone = [&](int step) {
    Sequence sequence(model->pool());
    return model.feed(sequence, RowClass::Prompt, prompt, step);
  };
  const Logits expected = alone(kChunk);
  EXPECT_TRUE(same_bits(alone(kPromptAlignment), expected));

  Sequence sequence(model->pool());
  for (const int rows : {64, 192, 44}) {
    Sequence neighbour(model->pool());
    Batch batch{.row_class = RowClass::Prompt};
    batch.add(neighbour, random_tokens(37, kVocabulary, rows));
    batch.add(sequence, std::span(prompt).subspan(sequence.position(), rows));
    EXPECT_TRUE(same_bits(model.logits_of(batch).back(), rows_of(expected, sequence.position(), rows)));
    sequence.commit(rows);
  }
}

TEST_P(Invariance, APromptWithoutLogitsFillsTheSameCaches) {
  LoadedModel model = load(1);
  const std::vector<Token> prompt = random_tokens(kFirstSelection + 10, kVocabulary, 6);
  const std::vector<Token> reply = random_tokens(3, kVocabulary, 7);
  const Logits expected = decode_alone(model, prompt, reply);
  decode_alone(model, random_tokens(kChunk, kVocabulary, 8), reply);  // leaves other rows in the frames

  Sequence sequence(model->pool());
  for (const int rows : {64, 64, kFirstSelection + 10 - 128}) {
    Batch batch{.row_class = RowClass::Prompt};
    batch.add(sequence, std::span(prompt).subspan(sequence.position(), rows));
    model->run(batch);
    sequence.commit(rows);
  }
  EXPECT_TRUE(same_bits(model.feed(sequence, RowClass::Reply, reply, 1), expected));
}

TEST_P(Invariance, APromptStepFoldsThePendingReplyRows) {
  LoadedModel model = load(1);
  const std::vector<Token> tokens = random_tokens(30, kVocabulary, 9);
  const auto after_reply = [&](int step) {
    Sequence sequence(model->pool());
    model.feed(sequence, RowClass::Reply, std::span(tokens).first(14), step);
    return model.feed(sequence, RowClass::Prompt, std::span(tokens).subspan(14), kChunk);
  };
  EXPECT_TRUE(same_bits(after_reply(7), after_reply(1)));
}

TEST_P(Invariance, ARowMayBringItsOwnEmbeddingAndRotaryPositions) {
  LoadedModel model = load(1);
  const std::vector<Token> tokens = random_tokens(9, kVocabulary, 10);
  const auto with_last_row = [&](const auto& change) {
    Sequence sequence(model->pool());
    Batch batch{.row_class = RowClass::Prompt};
    change(batch.add(sequence, tokens).back());
    return model.logits_of(batch).front();
  };
  const StoredMatrix& table = model.description().embedding;
  std::vector<float> own(table.cols());
  std::vector<float> other(table.cols());
  table.read_floats(tokens.back(), own);
  table.read_floats(tokens.front(), other);

  const Logits text = with_last_row([](Row&) {});
  EXPECT_TRUE(same_bits(with_last_row([&](Row& row) { row.embedding = own; }), text));
  EXPECT_FALSE(same_bits(with_last_row([&](Row& row) { row.embedding = other; }), text));
  for (size_t axis = 0; axis < 3; ++axis) {
    EXPECT_FALSE(same_bits(with_last_row([&](Row& row) { row.rotary[axis] += 5; }), text)) << "axis " << axis;
  }
}

TEST_P(Invariance, ARefusedStepChangesNothing) {
  LoadedModel model = load(1);
  const std::vector<Token> tokens = random_tokens(4, kVocabulary, 11);
  const Logits expected = decode_alone(model, {}, tokens);

  Sequence sequence(model->pool());
  model.feed(sequence, RowClass::Reply, std::span(tokens).first(2), 1);
  for (const std::vector<Token>& bad : {{kVocabulary}, {-1}, std::vector<Token>(9), std::vector<Token>()}) {
    Batch batch;
    batch.add(sequence, bad);
    EXPECT_THROW(model->run(batch), Error);
  }
  EXPECT_THROW(sequence.commit(1), Error);
  EXPECT_TRUE(same_bits(model.feed(sequence, RowClass::Reply, std::span(tokens).last(2), 1),
                        rows_of(expected, 2, 2)));
}

}  // namespace
}  // namespace bellows::test
