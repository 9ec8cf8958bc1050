#include "engine/sampler.h"

#include <cmath>
#include <limits>
#include <random>

#include "base/error.h"

namespace bellows {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
constexpr float kLowestTemperature = 1e-6F;

uint64_t random_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

void check_sampling(const SamplingOptions& options, int vocabulary) {
  require(std::isfinite(options.temperature) && options.temperature >= 0, "temperature must be 0 or more");
  require(options.top_k >= 0, "top_k must be 0 (off) or more");
  require(options.top_p > 0 && options.top_p <= 1, "top_p must be above 0 and at most 1");
  require(options.min_p >= 0 && options.min_p <= 1, "min_p must be from 0 to 1");
  require(std::isfinite(options.presence_penalty) && std::isfinite(options.frequency_penalty),
          "the presence and frequency penalties must be finite");
  require(std::isfinite(options.repetition_penalty) && options.repetition_penalty > 0,
          "repetition_penalty must be above 0");
  for (const auto& [token, bias] : options.logit_bias) {
    require(token >= 0 && token < vocabulary, "logit_bias names token {}, outside the model's range, 0 to {}",
            token, vocabulary - 1);
    require(std::isfinite(bias) || bias == kBanned, "the logit_bias of token {} must be a number", token);
  }
}

Sampler::Sampler(const GenerationRequest& request, const TokenMask& mask)
    : presence_penalty_(request.sampling.presence_penalty),
      frequency_penalty_(request.sampling.frequency_penalty),
      repetition_penalty_(request.sampling.repetition_penalty),
      tokens_until_stop_(request.min_tokens) {
  const SamplingOptions& options = request.sampling;
  row_ = {.seed = options.seed ? *options.seed : random_seed(),
          .temperature = options.temperature < kLowestTemperature ? 0 : options.temperature,
          .top_k = options.top_k,
          .top_p = options.top_p,
          .min_p = options.min_p};

  const auto can_be_drawn = [&](Token token) { return token >= 0 && token < mask.candidates(); };
  for (const auto& [token, bias] : options.logit_bias) {
    if (can_be_drawn(token)) edit_for(token).bias = bias;
  }
  for (const Token token : mask.suppressed()) edit_for(token).bias = kBanned;
  if (tokens_until_stop_ <= 0) return;
  for (const Token token : request.stop_tokens) {
    if (!can_be_drawn(token)) continue;
    edit_for(token);
    early_bans_.push_back(edit_index_.at(token));
  }
}

RowSampling Sampler::next_row(int position, std::vector<LogitEdit>& step_edits) const {
  RowSampling row = row_;
  row.position = position;
  row.first_edit = static_cast<int32_t>(step_edits.size());
  row.edits = static_cast<int32_t>(edits_.size());
  step_edits.insert(step_edits.end(), edits_.begin(), edits_.end());
  for (const size_t index : early_bans_) step_edits[row.first_edit + index].bias = kBanned;
  return row;
}

void Sampler::accept(Token token) {
  if (tokens_until_stop_ > 0) --tokens_until_stop_;
  if (tokens_until_stop_ == 0) early_bans_.clear();
  if (presence_penalty_ == 0 && frequency_penalty_ == 0 && repetition_penalty_ == 1) return;
  LogitEdit& edit = edit_for(token);
  edit.repetition = repetition_penalty_;
  edit.penalty = presence_penalty_ + frequency_penalty_ * static_cast<float>(++counts_[token]);
}

LogitEdit& Sampler::edit_for(Token token) {
  const auto [entry, is_new] = edit_index_.try_emplace(token, edits_.size());
  if (is_new) edits_.push_back({.token = token});
  return edits_[entry->second];
}

}  // namespace bellows
