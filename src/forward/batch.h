#pragma once

#include <array>
#include <span>
#include <vector>

#include "forward/context_ids.h"
#include "memory/page_table.h"

namespace bellows {

/// A text and its caches. It holds a page table and frames of the pool until it is destroyed.
class Sequence {
 public:
  explicit Sequence(CachePool& pool) : pages_(pool), budget_(pool.layout().budget) {}

  /// How many rows have been committed.
  [[nodiscard]] int position() const { return pages_.position(); }

  /// Accepts the first `rows` rows of its last step: all of a prompt step, or any prefix of a reply step.
  /// This only counts them. Later steps fold them into the recurrent state and overwrite the rest.
  void commit(int rows);

  /// What a key budget goes by. It must not change once there are rows beyond the budget to run.
  void set_focus(Focus focus) { focus_ = std::move(focus); }
  /// As of its latest choice of pages. One that was weighed further on serves for every view up to there.
  [[nodiscard]] const Relevance& relevance() const { return relevance_; }
  void set_relevance(Relevance relevance) { relevance_ = std::move(relevance); }
  /// The most rows that its next step may have, since a step reads through one view.
  [[nodiscard]] int rows_in_view() const { return budget_.view_end(position(), focus_) - position(); }

  /// How many frames a step of `rows` more rows would take from the pool.
  [[nodiscard]] int frames_wanted(int rows) const { return pages_.frames_wanted(rows); }
  [[nodiscard]] int pages_held() const { return pages_.pages_held(); }

 private:
  friend class DeviceModel;
  friend class Retriever;
  friend class StepWriter;

  PageTable pages_;
  std::vector<Token> tokens_;  // the committed ones, then the rest of the last step
  ContextIds context_ids_;
  KeyBudget budget_;
  Focus focus_;
  Relevance relevance_;
  int view_begin_ = -1;  // of the view that its page table shows
  int pending_ = 0;
  int uncommitted_ = 0;  // rows of the last step, until commit()
  RowClass last_class_ = RowClass::Prompt;
};

struct Row {
  Token token = 0;
  int index = 0;                     // in its sequence's caches
  std::array<int, 3> rotary{};       // time, height and width; for text, all are the index
  std::span<const float> embedding;  // if not empty, it replaces the token's
  RowSampling sampling;              // for a reply row; its edits count from the start of Batch::edits
};

struct StepSize {
  int rows = 0;
  int sequences = 0;
};

/// Which draft models run at the end of a reply step, to guess what follows each sequence's accepted rows.
/// Their contexts follow the text whether they run or not.
struct Drafting {
  bool drafter = false;
  int mtp_steps = 0;              // each overwrites one of the drafter's guesses, from the first on
  bool whole_vocabulary = false;  // for the drafter, or the MTP head if it is alone; otherwise a shortlist

  [[nodiscard]] int drafts() const { return drafter ? kMaxDrafts : mtp_steps; }
};

/// The rows of one step. It keeps its memory from one step to the next.
struct Batch {
  struct Member {
    Sequence* sequence;
    int rows;
    int drafts = 0;  // how many of its last rows are guesses
    /// In a prompt step: how many more rows are sure to be read before a reply starts from this text. Rows
    /// that will have left the draft models' windows by then are spared their work.
    int rows_to_come = 0;
  };

  void reset(RowClass new_class);
  /// Appends a sequence's next rows, as text that is sampled greedily. The result lasts until the next call.
  std::span<Row> add(Sequence& sequence, std::span<const Token> tokens);

  [[nodiscard]] StepSize size() const {
    return {static_cast<int>(rows.size()), static_cast<int>(members.size())};
  }

  RowClass row_class = RowClass::Reply;
  bool wants_logits = false;  // of prompt rows, which otherwise stop once the last layer's cache is written
  std::vector<Member> members;
  std::vector<Row> rows;
  std::vector<LogitEdit> edits;  // at most the vocabulary's size for each sequence of the limits
  std::vector<uint32_t> masks;   // [masks, mask_words(vocabulary)], at most one for each row
  Drafting drafting;
};

}  // namespace bellows
