// A row's bits do not depend on where its pages live, nor on whether its sequence was saved and restored.

#include <algorithm>
#include <thread>

#include "base/mapped_file.h"
#include "forward/loaded_model.h"
#include "memory/point_rows.h"
#include "support/test_data.h"
#include "text/text_model.h"

namespace bellows::test {
namespace {

constexpr int kVocabulary = 512;
constexpr int kContext = 1024;  // four pages of block means
constexpr int kChunk = 128;
constexpr int kHostFrames = 400;

using Logits = std::vector<float>;

void append(Logits& all, const Logits& more) { all.insert(all.end(), more.begin(), more.end()); }

/// Asks for more than there can be, so that all that may leave the device does.
void evict_all(LoadedModel& model) { EXPECT_FALSE(model->pool().make_room(model->plan().frames + 1)); }

void expect_empty_pool(LoadedModel& model) {
  EXPECT_EQ(model->pool().frames().in_use(), 0);
  EXPECT_EQ(model->pool().host().in_use(), 0);
}

class Tiers : public OnEachBackend {
 protected:
  static LoadedModel load(LoadedModel::Options options) {
    options.plan.context = kContext;
    options.plan.prompt_rows = kChunk;
    options.host_frames = options.host_frames > 0 ? options.host_frames : kHostFrames;
    return {GetParam(), data_path("golden/real-heads-mixed"), options};
  }

  /// Some reply rows and then some prompt rows, enough to finish every begun page of tokens.
  static Logits go_on(LoadedModel& model, Sequence& sequence, unsigned seed) {
    Logits logits = model.feed(sequence, RowClass::Reply, random_tokens(5, kVocabulary, seed), 1);
    append(logits, model.feed(sequence, RowClass::Prompt, random_tokens(70, kVocabulary, seed + 1), kChunk));
    return logits;
  }

  /// Fills the context with both classes of rows in turn. If `spill`, every finished page is on the host.
  static Logits converse(LoadedModel& model, unsigned seed, bool spill) {
    Sequence sequence(model->pool());
    Logits logits;
    for (const int rows : {300, 200, 6, 250, 190}) {
      append(logits,
             model.feed(sequence, RowClass::Prompt, random_tokens(rows, kVocabulary, ++seed), kChunk));
      if (spill) evict_all(model);
      append(logits, model.feed(sequence, RowClass::Reply, random_tokens(15, kVocabulary, ++seed), 3));
    }
    return logits;
  }
};

INSTANTIATE_TEST_SUITE_P(, Tiers, model_backends(), name_of_backend);
INSTANTIATE_TEST_SUITE_P(Split, Tiers, split_backends(), name_of_backend);

TEST_P(Tiers, SpilledPagesGiveTheBitsOfResidentOnes) {
  const PlanOptions plan{.reply_rows_per_sequence = 3};
  LoadedModel resident = load({.plan = plan});
  const Logits expected = converse(resident, 1, false);
  EXPECT_EQ(resident->far_cache_counters().reads, 0);

  // No far cache, and at times no room for staging.
  LoadedModel bare = load(
      {.plan = plan, .frames = [](const CacheLayout& caches) { return caches.least_frames(kContext) - 2; }});
  EXPECT_TRUE(same_bits(converse(bare, 1, false), expected));
  EXPECT_GT(bare->pool().host().pinned_bytes(), 0);
  expect_empty_pool(bare);

  LoadedModel thrashing = load({.plan = plan, .far_cache_slots = FarCache::kWays});
  EXPECT_TRUE(same_bits(converse(thrashing, 1, true), expected));
  const FarCache::Counters counters = thrashing->far_cache_counters();
  EXPECT_GT(counters.misses, counters.reads / 2);
  EXPECT_LT(counters.misses, counters.reads);
}

TEST_P(Tiers, AFarCacheInThePromptsMemoryIsEmptiedByAPrompt) {
  const PlanOptions plan{.reply_rows_per_sequence = 3};
  LoadedModel own = load({.plan = plan, .far_cache_slots = 64});
  LoadedModel borrowing = load({.plan = plan, .far_cache_slots = 64, .far_cache_borrows = true});
  ASSERT_LT(borrowing->plan().far_cache_bytes, own->plan().far_cache_bytes / 4);
  EXPECT_TRUE(same_bits(converse(borrowing, 1, true), converse(own, 1, true)));
  const FarCache::Counters counters = borrowing->far_cache_counters();
  EXPECT_GT(counters.misses, own->far_cache_counters().misses);
  EXPECT_LT(counters.misses, counters.reads);
}

TEST_P(Tiers, TheFarCacheForgetsAHostFrameThatIsUsedAgain) {
  // Int8 rows, whose size is no power of two, are covered on the way.
  LoadedModel model = load({.plan = {.cache = CacheFormat::Int8}, .far_cache_slots = 1024});
  const auto reply_to = [&](unsigned seed, bool spill) {
    Sequence sequence(model->pool());
    model.feed(sequence, RowClass::Prompt, random_tokens(400, kVocabulary, seed), kChunk);
    if (spill) evict_all(model);
    return model.feed(sequence, RowClass::Reply, random_tokens(30, kVocabulary, seed), 1);
  };
  const Logits expected = reply_to(2, false);
  reply_to(1, true);
  EXPECT_TRUE(same_bits(reply_to(2, true), expected));
  const FarCache::Counters counters = model->far_cache_counters();
  EXPECT_LT(counters.misses, counters.reads / 2);
}

TEST_P(Tiers, SequencesWithSpilledPagesShareAStep) {
  LoadedModel model = load({.plan = {.sequences = 2}, .far_cache_slots = 32});
  const auto run_together = [&](bool spill) {
    Sequence first(model->pool());
    model.feed(first, RowClass::Prompt, random_tokens(300, kVocabulary, 1), kChunk);
    const std::unique_ptr<Sequence> second = model->restore(model->save(first));
    model.feed(*second, RowClass::Prompt, random_tokens(250, kVocabulary, 2), kChunk);
    if (spill) evict_all(model);
    Logits logits;
    for (const auto& [row_class, rows] :
         {std::pair{RowClass::Reply, 1}, {RowClass::Prompt, 40}, {RowClass::Reply, 1}}) {
      Batch batch{.row_class = row_class};
      for (Sequence* sequence : {&first, second.get()})
        batch.add(*sequence, random_tokens(rows, kVocabulary, 3));
      for (const Logits& member : model.logits_of(batch)) append(logits, member);
      for (Sequence* sequence : {&first, second.get()}) sequence->commit(rows);
    }
    return logits;
  };
  EXPECT_TRUE(same_bits(run_together(true), run_together(false)));
  EXPECT_GT(model->far_cache_counters().reads, 0);
  expect_empty_pool(model);
}

TEST_P(Tiers, ARestoredSequenceGoesOnAsIfItHadNeverStopped) {
  LoadedModel model = load({.plan = {.sequences = 2, .reply_rows_per_sequence = 4}, .far_cache_slots = 16});
  // Prompt rows, and reply rows of which the last step's are pending: within a block, and at a page's end.
  for (const std::pair<int, int>& rows : {std::pair{1, 0}, {0, 2}, {256, 0}, {253, 3}, {323, 7}}) {
    const int prompt = rows.first;
    const int reply = rows.second;
    SCOPED_TRACE(testing::Message() << prompt << " + " << reply << " rows");
    const auto begin = [&] {
      auto sequence = std::make_unique<Sequence>(model->pool());
      model.feed(*sequence, RowClass::Prompt, random_tokens(prompt, kVocabulary, 1), kChunk);
      model.feed(*sequence, RowClass::Reply, random_tokens(reply, kVocabulary, 2), 4);
      return sequence;
    };
    const Logits expected = go_on(model, *begin(), 3);

    auto saved = begin();
    const auto point = model->save(*saved);
    go_on(model, *model->restore(point), 5);  // a sibling that takes another way
    EXPECT_TRUE(same_bits(go_on(model, *saved, 3), expected));
    saved.reset();

    evict_all(model);
    EXPECT_EQ(model->pool().frames().in_use(), 0);
    EXPECT_TRUE(same_bits(go_on(model, *model->restore(point), 3), expected));
  }
  expect_empty_pool(model);
}

std::vector<std::byte> bytes_of(const PointRows& rows) {
  std::vector<std::byte> bytes;
  for (const RowArray& array : rows.arrays()) {
    const size_t start = bytes.size();
    for (const auto piece : rows.pieces(array, array.first_row, array.end_row)) {
      bytes.insert(bytes.end(), piece.begin(), piece.end());
    }
    EXPECT_EQ(bytes.size() - start, static_cast<size_t>(array.end_row - array.first_row) * array.row_bytes);
  }
  return bytes;
}

void fill(const PointRows& rows, std::span<const std::byte> bytes) {
  for (const RowArray& array : rows.arrays()) {
    for (const auto piece : rows.pieces(array, array.first_row, array.end_row)) {
      std::ranges::copy(bytes.first(piece.size()), piece.begin());
      bytes = bytes.subspan(piece.size());
    }
  }
  EXPECT_TRUE(bytes.empty());
}

TEST_P(Tiers, APointsRowsCarryItToAnotherLayout) {
  LoadedModel from = load({.plan = {.reply_rows_per_sequence = 8}});
  LoadedModel to = load({.plan = {.reply_rows_per_sequence = 1}});
  for (const int prompt : {1, 325}) {
    const auto export_from = [&](LoadedModel& model, Sequence& sequence) {
      model.feed(sequence, RowClass::Prompt, random_tokens(prompt, kVocabulary, 1), kChunk);
      model.feed(sequence, RowClass::Reply, random_tokens(1, kVocabulary, 2), 1);
      return PointRows::of(model->save(sequence));
    };
    Sequence original(from->pool());
    const std::optional<PointRows> exported = export_from(from, original);
    if (!exported) FAIL() << "no room to export";
    std::vector<std::byte> bytes;
    std::jthread reader([&] { bytes = bytes_of(*exported); });
    evict_all(from);
    const Logits expected = go_on(from, original, 3);
    reader.join();

    const std::span<const Token> tokens = exported->point()->tokens();
    const std::optional<PointRows> imported = PointRows::blank(to->pool(), {tokens.begin(), tokens.end()});
    if (!imported) FAIL() << "no room to import";
    fill(*imported, bytes);
    EXPECT_TRUE(same_bits(go_on(to, *to->restore(imported->point()), 3), expected));
  }
  expect_empty_pool(from);
  expect_empty_pool(to);
}

TEST_P(Tiers, AFullHostCostsOnlyTheSaving) {
  LoadedModel model = load({.host_frames = 2});
  const std::vector<Token> text = random_tokens(10, kVocabulary, 1);
  const auto reply = [&](bool try_saving) {
    Sequence sequence(model->pool());
    model.feed(sequence, RowClass::Reply, text, 1);
    if (try_saving) {
      EXPECT_EQ(model->save(sequence), nullptr);
      EXPECT_FALSE(PointRows::blank(model->pool(), text));
    }
    return go_on(model, sequence, 2);
  };
  EXPECT_TRUE(same_bits(reply(true), reply(false)));
  expect_empty_pool(model);
}

/// Runs all of `prompt` after the sequence's rows, and decodes greedily to the end of the turn.
std::string answer(LoadedModel& model, Sequence& sequence, const Tokenizer& tokenizer,
                   std::span<const Token> prompt) {
  while (prompt.size() > 1) {
    const int rows = std::min(model->limits().prompt_rows, static_cast<int>(prompt.size()) - 1);
    Batch batch{.row_class = RowClass::Prompt};
    batch.add(sequence, prompt.first(rows));
    model->run(batch);
    sequence.commit(rows);
    prompt = prompt.subspan(rows);
  }
  std::vector<Token> reply;
  for (Token token = prompt.front(); reply.size() < 20; reply.push_back(token)) {
    Batch batch;
    batch.add(sequence, {&token, 1});
    token = model->run(batch).front();
    sequence.commit(1);
    if (tokenizer.is_special(token)) break;
  }
  return tokenizer.decode(reply);
}

TEST_P(Tiers, ThePocketModelRecallsPinsAndCodesAt32K) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "32K tokens take minutes under a sanitizer";
#endif
  if (GetParam() == "exact") GTEST_SKIP() << "32K tokens take minutes in plain arithmetic";
  constexpr int kLength = 32768;
  const TextModel text = TextModel::load(data_path("pocket/model"));
  const Tokenizer& tokenizer = text.tokenizer();
  LoadedModel model(GetParam(), data_path("pocket/model"),
                    {.plan = {.context = kLength, .prompt_rows = 1024},
                     .candidates = tokenizer.size(),
                     .frames =
                         [](const CacheLayout& caches) {
                           return caches.least_frames(kLength) + caches.staging_frames(kLength) / 2;
                         },
                     .host_frames = 1000,
                     .far_cache_slots = 64});

  const MappedFile file(data_path("pocket/eval.txt"));
  const std::string_view stories = file.text();
  const auto filler = [&](int percent) {
    return std::string(stories.substr(0, stories.find("\n\n", stories.size() * percent / 100) + 2));
  };
  const auto ask = [](const std::string& question) {
    return question + "<|agens_end|>\n<|agens_start|>assistant\n<|think|>\n\n<|/think|>\n\n";
  };
  const std::vector<Token> prompt = tokenizer.encode(
      "<|agens_start|>user\n" + filler(10) + "The pin for Leo is 2917. " + filler(20) +
      "The code for Alice is 4821. " + filler(65) + filler(65) + ask("What is the pin for Leo?"));
  ASSERT_GT(prompt.size(), 32000);

  Sequence sequence(model->pool());
  EXPECT_EQ(answer(model, sequence, tokenizer, prompt), "The pin for Leo is 2917.");
  EXPECT_EQ(
      answer(model, sequence, tokenizer,
             tokenizer.encode("<|agens_end|>\n<|agens_start|>user\n" + ask("What is the code for Alice?"))),
      "The code for Alice is 4821.");
  EXPECT_GT(model->far_cache_counters().misses, 0);
}

}  // namespace
}  // namespace bellows::test
