#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "text/marked_text.h"
#include "text/tokenizer_data.h"

namespace bellows {

/// Byte-level BPE. Safe from any thread.
class Tokenizer {
 public:
  /// Throws Error if the data contradicts itself.
  explicit Tokenizer(const TokenizerData& data);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  /// Added tokens are recognised, and nothing is put before or after. Bytes that are not UTF-8 count as
  /// U+FFFD.
  [[nodiscard]] std::vector<Token> encode(std::string_view text) const;
  /// The same, except that a special token, or one of `markers`, is plain text where any of it is quoted.
  [[nodiscard]] std::vector<Token> encode(const MarkedText& text, std::span<const Token> markers) const;
  /// Special tokens are shown, and broken characters become U+FFFD.
  [[nodiscard]] std::string decode(std::span<const Token> tokens) const;

  /// May be part of a character. Empty for an id that has no token.
  [[nodiscard]] std::string_view bytes(Token token) const;
  [[nodiscard]] bool is_special(Token token) const;
  [[nodiscard]] std::optional<Token> find_added(std::string_view text) const;
  [[nodiscard]] std::span<const Token> leading_tokens() const;
  /// One more than the highest id.
  [[nodiscard]] int size() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace bellows
