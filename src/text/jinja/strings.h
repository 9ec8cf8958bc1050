#pragma once

#include <cstdint>
#include <string_view>

#include "text/jinja/value.h"

// Python's operations on strings. A quoted byte stays quoted through all of them.
namespace bellows::jinja {

enum class Side : uint8_t { Left, Right, Both };
enum class LetterCase : uint8_t { Lower, Upper, Capitalized, Title };

int64_t count_chars(std::string_view text);

/// Like string_view::find, but in linear time.
size_t find_text(std::string_view text, std::string_view wanted, size_t from);

/// Removes the characters in the string `chars`, or white space if that is absent.
MarkedText strip(const MarkedText& text, const Value& chars = {}, Side side = Side::Both);

/// Cuts at most `limit` times (without limit if negative) at the string `separator`, or at runs of white
/// space if that is absent.
Items split(const MarkedText& text, const Value& separator, int64_t limit = -1);
Items split_lines(const MarkedText& text);

Value join(const Items& items, const MarkedText& separator);
Value replace(const MarkedText& text, const Value& old_text, const Value& new_text, int64_t limit);
Value change_case(const MarkedText& text, LetterCase letter_case);

}  // namespace bellows::jinja
