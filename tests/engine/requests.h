#pragma once

#include "engine/request.h"
#include "forward/loaded_model.h"
#include "support/test_data.h"

namespace bellows::test {

inline constexpr int kCandidates = 480;
inline constexpr int kContext = 400;

/// A random model, whose flat distributions turn any changed bit into other tokens before long.
inline std::unique_ptr<LoadedModel> load_random_model(std::string_view backend,
                                                      LoadedModel::Options options) {
  options.plan.context = kContext;
  options.plan.side_context = kContext;
  options.candidates = kCandidates;
  return std::make_unique<LoadedModel>(backend, data_path("golden/real-heads-mixed"), options);
}

inline GenerationRequest sampled_request(int prompt_tokens, int max_tokens, unsigned seed) {
  return {.prompt = random_tokens(prompt_tokens, kCandidates, seed),
          .sampling = {.temperature = 2, .presence_penalty = 0.3F, .seed = seed},
          .max_tokens = max_tokens};
}

/// All the events of a request.
struct Reply {
  void add(const TokenEvent& event) {
    EXPECT_FALSE(finish.has_value()) << "an event came after the last";
    tokens.insert(tokens.end(), event.tokens.begin(), event.tokens.end());
    finish = event.finish;
    error = event.error;
    cached_tokens = event.cached_tokens;
  }

  std::vector<Token> tokens;
  std::optional<FinishReason> finish;
  std::string error;
  int cached_tokens = 0;
};

}  // namespace bellows::test
