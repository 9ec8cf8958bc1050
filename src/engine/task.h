#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/point_places.h"
#include "engine/request.h"
#include "engine/sampler.h"
#include "forward/batch.h"

namespace bellows {

struct Submission {
  GenerationRequest request;
  TokenSink sink;
  /// Once true, the request is dropped without another event. May be null.
  std::shared_ptr<const std::atomic<bool>> cancelled;
};

/// A request inside the scheduler.
struct Task {
  Task(Submission submission, const TokenMask& mask, int context);

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] bool over() const { return finish || (cancelled && *cancelled); }
  [[nodiscard]] PrefixKey key(int positions) const { return PrefixKey(tokens).first(positions); }

  /// The rows of this class that it has yet to run. Those of a reply are one, except while it is replayed.
  [[nodiscard]] int rows_left(RowClass row_class) const;
  /// The prompt rows that it takes of a step with `room` for them. They end at the next place for a point, or
  /// else where a cut changes no bit.
  [[nodiscard]] int prompt_rows_within(int room) const;

  void emit(Token token);
  void fail(const std::string& error);

  Sampler sampler;
  std::vector<Token> tokens;  // the prompt, then the reply so far
  std::vector<Token> stop_tokens;
  int prompt_rows;  // the prompt's last token runs as a reply row, so that prompt rows never need logits
  int longest;
  TokenSink sink;
  std::shared_ptr<const std::atomic<bool>> cancelled;
  std::optional<FinishReason> finish;

  std::unique_ptr<Sequence> sequence;        // null while it waits
  std::shared_ptr<const SavedPoint> parked;  // where it goes on from, if it had to make way

  ReuseHints hints;
  PointPlaces places;
  std::optional<int> cached_tokens;  // set when it first starts
  int archive_reach;                 // the longest point that it may still ask the archive for
};

}  // namespace bellows
