#include "text/detokenizer.h"

#include <utility>

#include "text/unicode.h"

namespace bellows {

std::string Detokenizer::feed(Token token) {
  if (skip_special_tokens_ && tokenizer_.is_special(token)) return {};
  held_ += tokenizer_.bytes(token);
  size_t settled = 0;
  while (settled < held_.size()) {
    const Utf8Char next = first_char(std::string_view(held_).substr(settled));
    if (next.is_cut) break;
    settled += next.size;
  }
  std::string text = repair_utf8(std::string_view(held_).substr(0, settled));
  held_.erase(0, settled);
  return text;
}

std::string Detokenizer::flush() { return repair_utf8(std::exchange(held_, {})); }

}  // namespace bellows
