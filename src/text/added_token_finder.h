#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer_data.h"

namespace bellows {

/// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  struct Match {
    Token token;
    size_t begin;  // with the white space that the token swallows
    size_t end;
  };

  void add(AddedToken token);
  [[nodiscard]] bool empty() const { return nodes_.size() == 1; }

  /// Passes over a special token, or one of `markers`, if any of it is quoted.
  [[nodiscard]] std::vector<Match> find_all(const MarkedText& text, std::span<const Token> markers) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    std::optional<AddedToken> token;
  };

  [[nodiscard]] const AddedToken* longest_at(const MarkedText& text, size_t begin,
                                             std::span<const Token> markers) const;

  std::vector<Node> nodes_{1};  // a trie
};

}  // namespace bellows
