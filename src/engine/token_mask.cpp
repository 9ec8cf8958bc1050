#include "engine/token_mask.h"

#include <algorithm>

#include "base/error.h"

namespace bellows {

TokenMask::TokenMask(int tokens, std::span<const Token> suppressed)
    : candidates_(tokens), suppressed_(suppressed.begin(), suppressed.end()) {
  std::erase_if(suppressed_, [&](Token token) { return token < 0 || token >= tokens; });
  std::ranges::sort(suppressed_);
  suppressed_.erase(std::ranges::unique(suppressed_).begin(), suppressed_.end());
  // A run of ids at the very end costs nothing once it is cut off.
  while (!suppressed_.empty() && suppressed_.back() == candidates_ - 1) {
    suppressed_.pop_back();
    --candidates_;
  }
  require(candidates_ > 0, "every token is suppressed: mend suppress_tokens in generation_config.json");
}

}  // namespace bellows
