#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/images/task_images.h"
#include "engine/point_places.h"
#include "engine/request.h"
#include "engine/sampler.h"
#include "engine/speculation/speculator.h"
#include "forward/device_model.h"

namespace bellows {

struct Submission {
  GenerationRequest request;
  TokenSink sink;
  /// Once true, the request is dropped without another event. May be null.
  std::shared_ptr<const std::atomic<bool>> cancelled;
};

/// A request inside the scheduler.
struct Task {
  Task(Submission submission, const TokenMask& mask, const DeviceModel& model, Speculator drafts);

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] bool over() const { return finish || (cancelled && *cancelled); }
  [[nodiscard]] PrefixKey key(int positions) const {
    return PrefixKey(images.empty() ? tokens : keys).first(positions);
  }
  /// Whether it may start from another request's point, and so skip rows.
  [[nodiscard]] bool may_resume() const { return !score_prompt; }

  /// The most of its prompt that it may take from such a point.
  [[nodiscard]] PrefixKey reusable() const { return key(question_begin); }

  /// The rows of this class that it has yet to run. Those of a reply are one, except while it is replayed.
  [[nodiscard]] int rows_left(RowClass row_class) const;
  /// Where its prompt steps must next be cut: at a place for a point, its question, or the prompt's end.
  [[nodiscard]] int next_cut() const;
  /// The prompt rows that it takes of a step with `room` for them. They end at the next cut or the
  /// view's end, or else where a cut changes no bit.
  [[nodiscard]] int prompt_rows_within(int room) const;
  /// The most drafts that could still join the reply, and that its next step has in view.
  [[nodiscard]] int room_for_drafts() const {
    return std::min(longest - length(), sequence->rows_in_view()) - 1;
  }

  /// Adds its next `rows` rows to the batch, and then a row for each draft.
  std::span<Row> add_rows(Batch& batch, int rows, std::span<const Token> drafts = {});

  /// Adds a token to the reply, which may finish it.
  void append(Token token);
  /// Sends the event, with all that is said in every one.
  void report(TokenEvent event);
  void fail(const std::string& error);
  /// Gives up the second reading of its question, for lack of host memory, and warns of that.
  void forgo_replay();

  Sampler sampler;
  Speculator speculator;
  std::vector<Token> tokens;  // the prompt, then the reply so far
  TaskImages images;
  std::vector<Token> keys;  // one for each token, if there are images
  std::vector<Token> stop_tokens;
  int prompt_rows;  // the prompt's last token runs as a reply row, so that prompt rows never need logits
  int longest;
  TokenSink sink;
  std::shared_ptr<const std::atomic<bool>> cancelled;
  std::optional<FinishReason> finish;
  int64_t arrival = 0;  // counts up

  std::optional<int> top_logprobs;
  bool score_prompt;
  int prompt_read = 0;  // never falls, even if the prompt has to be read again
  SpeculationCounts speculation;

  std::unique_ptr<Sequence> sequence;        // null while it waits
  std::shared_ptr<const SavedPoint> parked;  // where it goes on from, if it had to make way

  Focus focus;
  /// Beyond a key budget, the prompt rows from here on are read twice: to learn which pages they ask for, and
  /// then over those pages. Otherwise this is prompt_rows.
  int question_begin;
  std::shared_ptr<const SavedPoint> before_question;  // during the first of those readings

  ReuseHints hints;
  PointPlaces places;
  std::optional<int> cached_tokens;  // set when it first starts
  int archive_reach;                 // the longest point that it may still ask the archive for
};

/// A task's part in a step: its next `rows` rows, and then the first `drafts` of its speculator's.
struct Share {
  Task* task = nullptr;
  int rows = 0;
  int drafts = 0;
};

}  // namespace bellows
