#pragma once

#include <unordered_map>
#include <vector>

#include "backend/ops/sampling.h"
#include "engine/request.h"
#include "engine/token_mask.h"

namespace bellows {

/// Throws Error if an option is outside its range.
void check_sampling(const SamplingOptions& options, int vocabulary);

/// One request's sampling policy. The device draws the tokens; this says how, and keeps the list of logit
/// edits up to date so that a step only has to copy it.
class Sampler {
 public:
  Sampler(const GenerationRequest& request, const TokenMask& mask);

  /// How to draw the token at `position`. Appends its edits to those of the step.
  [[nodiscard]] RowSampling next_row(int position, std::vector<LogitEdit>& step_edits) const;

  /// Counts a generated token.
  void accept(Token token);

 private:
  LogitEdit& edit_for(Token token);

  RowSampling row_;
  float presence_penalty_;
  float frequency_penalty_;
  float repetition_penalty_;
  int tokens_until_stop_;           // what is left of the minimum length
  std::vector<size_t> early_bans_;  // the edits of the stop tokens, while that lasts
  std::vector<LogitEdit> edits_;
  std::unordered_map<Token, size_t> edit_index_;
  std::unordered_map<Token, int> counts_;
};

}  // namespace bellows
