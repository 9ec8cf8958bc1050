#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace bellows {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

struct Utf8Char {
  char32_t code;  // U+FFFD for bytes that are not a character
  size_t size;    // in bytes; at least 1
  bool is_cut;    // the text ended inside what could still become a character
};

/// `text` must not be empty.
Utf8Char first_char(std::string_view text);
Utf8Char last_char(std::string_view text);

/// Appends U+FFFD in place of a surrogate or a code beyond Unicode.
void append_utf8(std::string& text, char32_t code);

bool is_valid_utf8(std::string_view text);

/// Replaces each broken sequence with one U+FFFD, as Python and web browsers do.
std::string repair_utf8(std::string_view text);

/// Unicode's composed form, in n log n time. `text` must be valid.
std::string to_nfc(std::string_view text);

/// Unicode's White_Space.
bool is_space(char32_t code);
/// A letter, mark, digit or connector.
bool is_word_char(char32_t code);
char32_t to_lower(char32_t code);
char32_t to_upper(char32_t code);

std::string ascii_lower(std::string_view text);

/// Without ASCII white space at either end.
std::string_view trim(std::string_view text);
std::string_view trim_left(std::string_view text);

}  // namespace bellows
