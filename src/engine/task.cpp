#include "engine/task.h"

#include <algorithm>

#include "base/log.h"

namespace bellows {
namespace {

/// A large model reads this many rows in about the time of one pass over its weights.
constexpr int kLongestQuestion = 256;

/// Rows within the budget have seen everything already.
int find_question(const KeyBudget& budget, int last_message, int prompt_rows) {
  if (!budget.limited()) return prompt_rows;
  return std::min(prompt_rows, std::max({last_message, prompt_rows - kLongestQuestion, budget.positions()}));
}

}  // namespace

Task::Task(Submission submission, const TokenMask& mask, const DeviceModel& model, Speculator drafts)
    : sampler(submission.request, mask, model.vocabulary()),
      speculator(std::move(drafts)),
      tokens(std::move(submission.request.prompt)),
      images(submission.request.images),
      keys(images.empty() ? std::vector<Token>() : images.keys(tokens)),
      stop_tokens(std::move(submission.request.stop_tokens)),
      prompt_rows(length() - 1),
      longest(length() + std::min(submission.request.max_tokens, model.limits().context - length())),
      sink(std::move(submission.sink)),
      cancelled(std::move(submission.cancelled)),
      top_logprobs(submission.request.top_logprobs),
      score_prompt(submission.request.score_prompt),
      focus(std::move(submission.request.focus)),
      question_begin(
          find_question(model.plan().caches.budget, submission.request.reuse.last_message, prompt_rows)),
      hints(submission.request.reuse),
      archive_reach(question_begin) {}

int Task::next_cut() const {
  const int end = sequence->position() < question_begin ? question_begin : prompt_rows;
  return std::min(places.next().value_or(end), end);
}

int Task::rows_left(RowClass row_class) const {
  const int position = sequence->position();
  if (position < prompt_rows) return row_class == RowClass::Prompt ? prompt_rows - position : 0;
  return row_class == RowClass::Reply ? length() - position : 0;
}

int Task::prompt_rows_within(int room) const {
  const int position = sequence->position();
  const int end = position + std::min(next_cut() - position, sequence->rows_in_view());
  if (end - position <= room) return end - position;
  return std::max(0, (position + room) / kPromptAlignment * kPromptAlignment - position);
}

std::span<Row> Task::add_rows(Batch& batch, int rows, std::span<const Token> drafts) {
  const size_t known = tokens.size();
  tokens.insert(tokens.end(), drafts.begin(), drafts.end());
  const std::span<Row> added =
      batch.add(*sequence, std::span(tokens).subspan(sequence->position(), rows + drafts.size()));
  tokens.resize(known);
  images.fill(added);
  batch.members.back().drafts = static_cast<int>(drafts.size());
  return added;
}

void Task::append(Token token) {
  tokens.push_back(token);
  if (!images.empty()) keys.push_back(token);
  sampler.accept(token);
  prompt_read = prompt_rows + 1;
  if (length() == longest) finish = FinishReason::Length;
  if (std::ranges::find(stop_tokens, token) != stop_tokens.end()) finish = FinishReason::Stop;
}

void Task::report(TokenEvent event) {
  event.finish = finish;
  event.cached_tokens = cached_tokens.value_or(0);
  event.prompt_read = prompt_read;
  event.speculation = speculation;
  event.thinking_cut = sampler.thinking_cut();
  sink(std::move(event));
}

void Task::forgo_replay() {
  log_warning("Host memory is full, so a question is not read again over its pages: raise --host-gib");
  before_question.reset();
}

void Task::fail(const std::string& error) {
  const bool heard = !over();
  finish = FinishReason::Failed;
  if (heard) report({.error = error});
}

}  // namespace bellows
