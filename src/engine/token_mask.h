#pragma once

#include <span>
#include <vector>

#include "base/numeric.h"

namespace bellows {

/// The ids that are never drawn. A head has more rows than the tokenizer has tokens, and those rows carry
/// real probability.
class TokenMask {
 public:
  /// Masks every id from `tokens` on, which is the tokenizer's size, and those in `suppressed`.
  explicit TokenMask(int tokens, std::span<const Token> suppressed = {});

  /// This id and all later ones are masked.
  [[nodiscard]] int candidates() const { return candidates_; }
  /// The masked ids below candidates(), in rising order.
  [[nodiscard]] std::span<const Token> suppressed() const { return suppressed_; }

 private:
  int candidates_;
  std::vector<Token> suppressed_;
};

}  // namespace bellows
