#include "engine/task.h"

#include <algorithm>

namespace bellows {

Task::Task(Submission submission, const TokenMask& mask, int context)
    : sampler(submission.request, mask),
      tokens(std::move(submission.request.prompt)),
      stop_tokens(std::move(submission.request.stop_tokens)),
      prompt_rows(length() - 1),
      longest(length() + std::min(submission.request.max_tokens, context - length())),
      sink(std::move(submission.sink)),
      cancelled(std::move(submission.cancelled)),
      hints(submission.request.reuse),
      archive_reach(prompt_rows) {}

int Task::rows_left(RowClass row_class) const {
  const int position = sequence->position();
  if (position < prompt_rows) return row_class == RowClass::Prompt ? prompt_rows - position : 0;
  return row_class == RowClass::Reply ? length() - position : 0;
}

int Task::prompt_rows_within(int room) const {
  const int position = sequence->position();
  const int end = places.next().value_or(prompt_rows);
  if (end - position <= room) return end - position;
  return std::max(0, (position + room) / kPromptAlignment * kPromptAlignment - position);
}

void Task::emit(Token token) {
  tokens.push_back(token);
  sampler.accept(token);
  if (length() == longest) finish = FinishReason::Length;
  if (std::ranges::find(stop_tokens, token) != stop_tokens.end()) finish = FinishReason::Stop;
  sink({.tokens = {token}, .finish = finish, .cached_tokens = cached_tokens.value_or(0)});
}

void Task::fail(const std::string& error) {
  const bool heard = !over();
  finish = FinishReason::Failed;
  if (heard) sink({.finish = finish, .error = error});
}

}  // namespace bellows
