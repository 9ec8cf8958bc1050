#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer_data.h"

namespace bellows {

/// The tokens of one text. Most words come again, so it remembers where the tokens of recent pieces lie.
struct Encoding {
  struct Piece {
    std::string bytes;
    size_t first_token = 0;
    size_t end_token = 0;
  };

  explicit Encoding(size_t text_bytes);

  std::vector<Token> tokens;
  std::vector<Piece> recent;  // by hash; a power of two of them
};

/// The vocabulary and its merges.
class Bpe {
 public:
  /// Throws Error if a merge needs a token that the vocabulary lacks.
  explicit Bpe(const TokenizerData& data);
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;

  /// Encodes each piece by itself, in n log n time. A byte that has no token is left out, as in `tokenizers`.
  void encode(std::span<const std::string_view> pieces, Encoding& encoding) const;

  /// Each token's bytes, by id.
  [[nodiscard]] const std::vector<std::string>& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t rank;
    Token result;
  };
  class Word;

  [[nodiscard]] const Merge* find_merge(Token left, Token right) const;

  std::vector<std::string> vocabulary_;
  std::array<Token, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_map<std::string_view, Token> whole_pieces_;  // empty unless ignore_merges; views vocabulary_
};

}  // namespace bellows
