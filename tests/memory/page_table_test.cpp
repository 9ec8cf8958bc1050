#include "memory/page_table.h"

#include <gtest/gtest.h>

#include <list>
#include <random>
#include <set>

#include "arch/read_model.h"
#include "checkpoint/safetensors.h"
#include "support/test_data.h"

namespace bellows {
namespace {

constexpr StepLimits kLimits{
    .prompt_rows = 192, .reply_rows = 32, .reply_rows_per_sequence = 8, .sequences = 4, .context = 1500};

/// Stands in for a device. Steps stamp the cache rows that the model would write, and check the stamps of
/// those that it would read, all through tables that only the edits reach.
class PagedCaches : public testing::Test {
 protected:
  struct Text {
    Text(CachePool& pool, int64_t number) : pages(pool), id(number) {}
    PageTable pages;
    int64_t id;
    int position = 0;
  };

  void grow(Text& text, int rows) {
    const int wanted = text.pages.frames_wanted(text.position, rows);
    std::vector<PageTableEdit> edits;
    text.pages.grow(text.position, rows, edits);
    EXPECT_EQ(edits.size(), wanted);
    EXPECT_LE(wanted, pool_.layout.peak_new_frames());
    std::set<int> entries;
    for (const PageTableEdit& edit : edits) {
      EXPECT_TRUE(entries.insert(edit.entry).second) << "entry " << edit.entry << " is edited twice";
      tables_.at(edit.entry) = edit.frame;
    }
  }

  /// Checks rows `first` to `fresh` - 1, and stamps those from there to `end` - 1, at both their ends.
  void touch(const Text& text, const Stream& stream, int first, int fresh, int end) {
    const StepView view{
        .page_tables = tables_.data(), .frames = frames_.data(), .frame_bytes = pool_.layout.frame_bytes};
    for (int row = first; row < end; ++row) {
      const int64_t stamp = text.id << 40 | int64_t{stream.first_entry} << 20 | row;
      auto* head = view.cache_row<int64_t>({.table = text.pages.first_entry()}, stream, row);
      int64_t* tail = &std::span(head, stream.row_bytes / sizeof(int64_t)).back();
      if (row >= fresh) *head = *tail = stamp;
      if (*head != stamp || *tail != stamp)
        FAIL() << "row " << row << " was lost at position " << text.position;
    }
  }

  void run_step(Text& text, int rows) {
    grow(text, rows);
    const int position = text.position;
    for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
      if (const auto* delta = std::get_if<DeltaRule>(&model_.layers[layer].mixer)) {
        const auto& cache = std::get<DeltaCache>(pool_.layout.layers[layer]);
        const auto touch_all = [&](const Stream& stream, int n) {
          touch(text, stream, 0, position > 0 ? n : 0, n);
        };
        touch_all(cache.state, delta->shape.value_heads);
        touch_all(cache.conv, delta->shape.conv_heads());
        touch_all(cache.log, delta->shape.value_heads);
        continue;
      }
      const AttentionShape& shape = std::get<Attention>(model_.layers[layer].mixer).shape;
      const auto& cache = std::get<AttentionCache>(pool_.layout.layers[layer]);
      touch(text, cache.tokens, shape.window_start(position), position, position + rows);
      if (!shape.sparse()) continue;
      touch(text, cache.index_tokens, position - position % shape.block, position, position + rows);
      touch(text, cache.blocks, 0, position / shape.block, (position + rows) / shape.block);
      touch(text, cache.index_blocks, 0, position / shape.block, (position + rows) / shape.block);
    }
  }

  static void commit(Text& text, int rows) {
    text.position += rows;
    text.pages.trim(text.position);
  }

  Model model_ = read_model(open_safetensors_folder(test::data_path("pocket/model")));
  CacheLayout layout_{model_, kLimits, 2};
  CachePool pool_{layout_, FreeList(2 * layout_.peak_frames(kLimits.context)), FreeList(kLimits.sequences)};
  std::vector<int32_t> tables_ = std::vector<int32_t>(size_t{kLimits.sequences} * layout_.table_entries);
  std::vector<std::byte> frames_ = std::vector<std::byte>(pool_.frames.size() * layout_.frame_bytes);
};

TEST_F(PagedCaches, RandomStepsKeepEveryReadableRowAndAccountForEveryFrame) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  std::list<Text> texts;
  int refusals = 0;
  int completed = 0;
  for (int turn = 0; turn < 3000 && !HasFailure(); ++turn) {
    if (texts.size() < kLimits.sequences) texts.emplace_back(pool_, turn + 1);
    const auto text = std::next(texts.begin(), up_to(static_cast<int>(texts.size())) - 1);
    const bool prompt = up_to(2) == 1;
    const int rows = std::min(up_to(prompt ? kLimits.prompt_rows : 8), kLimits.context - text->position);

    if (rows == 0 || up_to(60) == 1) {
      completed += rows == 0 ? 1 : 0;
      texts.erase(text);
    } else if (text->pages.frames_wanted(text->position, rows) > pool_.frames.available()) {
      const int before = pool_.frames.available();
      EXPECT_THROW(grow(*text, rows), Error);
      EXPECT_EQ(pool_.frames.available(), before);
      ++refusals;
      texts.pop_back();
    } else {
      run_step(*text, rows);
      EXPECT_LE(text->pages.frames_held(),
                layout_.peak_frames(std::min(text->position + rows + 7, kLimits.context)));
      commit(*text, prompt ? rows : up_to(rows + 1) - 1);
    }

    int held = 0;
    for (const Text& live : texts) held += live.pages.frames_held();
    EXPECT_EQ(held + pool_.frames.available(), pool_.frames.size());
  }
  EXPECT_GT(refusals, 10);
  EXPECT_GT(completed, 10);

  texts.clear();
  EXPECT_EQ(pool_.tables.available(), kLimits.sequences);
  std::set<int32_t> frames;
  while (pool_.frames.available() > 0) frames.insert(pool_.frames.take());
  EXPECT_EQ(frames.size(), pool_.frames.size());
}

TEST_F(PagedCaches, AWindowHoldsOnlyThePagesThatItCovers) {
  Text text(pool_, 1);
  const auto frames_at = [&](int position) {
    for (; text.position < position; commit(text, 1)) grow(text, 1);
    return text.pages.frames_held();
  };
  // 256 positions add four pages to the dense layer, and one of block means to each of two sparse layers.
  const int before = frames_at(600);
  EXPECT_EQ(frames_at(600 + 256) - before, 4 + 2);
}

}  // namespace
}  // namespace bellows
