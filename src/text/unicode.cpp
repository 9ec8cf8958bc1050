#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace bellows {
namespace {

constexpr std::string_view kAsciiSpace = " \t\n\r\f\v";

bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

std::vector<int32_t> decompose(std::string_view text) {
  std::vector<int32_t> codes;
  codes.reserve(text.size());
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    std::array<int32_t, 8> parts{};  // no canonical decomposition has more than four
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(next.code), parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.size);
  }
  return codes;
}

/// The library's own reordering is quadratic in the length of a run of marks.
void reorder_marks(std::vector<int32_t>& codes) {
  const auto is_starter = [](int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

}  // namespace

Utf8Char first_char(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1, false};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacementCharacter, 1, false};

  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes beyond U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {kReplacementCharacter, i, true};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {kReplacementCharacter, i, false};
    code = (code << 6) | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {code, size, false};
}

Utf8Char last_char(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(4, text.size()) && is_continuation(text[text.size() - size])) ++size;
  const Utf8Char last = first_char(text.substr(text.size() - size));
  return last.size == size ? last : Utf8Char{kReplacementCharacter, 1, false};
}

void append_utf8(std::string& text, char32_t code) {
  const bool is_valid = utf8proc_codepoint_valid(static_cast<int32_t>(code));
  std::array<uint8_t, 4> bytes{};
  const auto size =
      utf8proc_encode_char(static_cast<int32_t>(is_valid ? code : kReplacementCharacter), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

bool is_valid_utf8(std::string_view text) {
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    if (next.code == kReplacementCharacter && !text.starts_with("\uFFFD")) return false;
    text.remove_prefix(next.size);
  }
  return true;
}

std::string repair_utf8(std::string_view text) {
  if (is_valid_utf8(text)) return std::string(text);
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    result += next.code == kReplacementCharacter ? "\uFFFD" : text.substr(0, next.size);
    text.remove_prefix(next.size);
  }
  return result;
}

std::string to_nfc(std::string_view text) {
  // Nothing below U+0300, whose first byte is 0xCC, changes or combines.
  if (std::ranges::all_of(text, [](char byte) { return static_cast<uint8_t>(byte) < 0xCC; })) {
    return std::string(text);
  }
  std::vector<int32_t> codes = decompose(text);
  reorder_marks(codes);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                                        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  std::string result;
  result.reserve(text.size());
  for (const int32_t code : codes) append_utf8(result, static_cast<char32_t>(code));
  return result;
}

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_word_char(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC;
}

char32_t to_lower(char32_t code) {
  return static_cast<char32_t>(utf8proc_tolower(static_cast<int32_t>(code)));
}

char32_t to_upper(char32_t code) {
  return static_cast<char32_t>(utf8proc_toupper(static_cast<int32_t>(code)));
}

std::string ascii_lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim_left(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kAsciiSpace), text.size()));
}

std::string_view trim(std::string_view text) {
  text = trim_left(text);
  return text.substr(0, text.find_last_not_of(kAsciiSpace) + 1);
}

}  // namespace bellows
