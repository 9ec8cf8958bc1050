#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

namespace bellows::jinja {
namespace {

/// Python adds ASCII's four separators to Unicode's set.
bool is_python_space(char32_t code) { return is_space(code) || (code >= 0x1C && code <= 0x1F); }

/// The end of the run, from `offset` on, of characters that are white space or that are not.
size_t skip_run(std::string_view text, size_t offset, bool of_space) {
  while (offset < text.size()) {
    const Utf8Char next = first_char(text.substr(offset));
    if (is_python_space(next.code) != of_space) break;
    offset += next.size;
  }
  return offset;
}

void add_piece(Items& pieces, const MarkedText& text, size_t begin, size_t end) {
  check_count(pieces.size() + 1);
  pieces.push_back(Value::string(text.slice(begin, end)));
}

Items split_at_spaces(const MarkedText& text, int64_t limit) {
  Items pieces;
  for (size_t begin = skip_run(text.text(), 0, true); begin < text.size();) {
    const size_t end = std::ssize(pieces) == limit ? text.size() : skip_run(text.text(), begin, false);
    add_piece(pieces, text, begin, end);
    begin = skip_run(text.text(), end, true);
  }
  return pieces;
}

}  // namespace

int64_t count_chars(std::string_view text) {
  int64_t count = 0;
  for (; !text.empty(); text.remove_prefix(first_char(text).size)) ++count;
  return count;
}

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

MarkedText strip(const MarkedText& text, const Value& chars, Side side) {
  const auto goes = [&](const Utf8Char& c, std::string_view bytes) {
    return chars.is_absent() ? is_python_space(c.code) : chars.as_string().find(bytes) != std::string::npos;
  };
  std::string_view rest = text.text();
  while (side != Side::Right && !rest.empty()) {
    const Utf8Char c = first_char(rest);
    if (!goes(c, rest.substr(0, c.size))) break;
    rest.remove_prefix(c.size);
  }
  const size_t begin = text.size() - rest.size();
  while (side != Side::Left && !rest.empty()) {
    const Utf8Char c = last_char(rest);
    if (!goes(c, rest.substr(rest.size() - c.size))) break;
    rest.remove_suffix(c.size);
  }
  return text.slice(begin, begin + rest.size());
}

Items split(const MarkedText& text, const Value& separator, int64_t limit) {
  if (separator.is_absent()) return split_at_spaces(text, limit);
  require(!separator.as_string().empty(), "a string cannot be split at an empty separator");
  Items pieces;
  size_t begin = 0;
  while (std::ssize(pieces) != limit) {
    const size_t end = find_text(text.text(), separator.as_string(), begin);
    if (end == std::string::npos) break;
    add_piece(pieces, text, begin, end);
    begin = end + separator.as_string().size();
  }
  add_piece(pieces, text, begin, text.size());
  return pieces;
}

Items split_lines(const MarkedText& text) {
  Items lines;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.text().find_first_of("\r\n", begin), text.size());
    add_piece(lines, text, begin, end);
    begin = end + (text.text().compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  return lines;
}

Value join(const Items& items, const MarkedText& separator) {
  MarkedText text;
  for (const Value& item : items) {
    if (&item != items.data()) text.append(separator);
    text.append(to_text(item));
    check_size(text.size());
  }
  return Value::string(std::move(text));
}

Value replace(const MarkedText& text, const Value& old_text, const Value& new_text, int64_t limit) {
  return join(split(text, old_text, limit), new_text.as_marked());
}

Value change_case(const MarkedText& text, LetterCase letter_case) {
  MarkedText result;
  bool follows_letter = false;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = first_char(std::string_view(text.text()).substr(at));
    const bool is_upper = letter_case == LetterCase::Upper ||
                          (letter_case == LetterCase::Capitalized && at == 0) ||
                          (letter_case == LetterCase::Title && !follows_letter);
    std::string bytes;
    append_utf8(bytes, is_upper ? to_upper(next.code) : to_lower(next.code));
    result.append(bytes, text.has_quoted(at, at + next.size));
    follows_letter = to_upper(next.code) != to_lower(next.code);
    at += next.size;
  }
  return Value::string(std::move(result));
}

}  // namespace bellows::jinja
