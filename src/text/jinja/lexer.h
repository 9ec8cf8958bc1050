#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bellows::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    Text,
    OutputOpen,
    BlockOpen,
    TagClose,
    Name,
    Integer,
    Float,
    String,
    Symbol,
    End
  };

  Kind kind;
  std::string text;  // of a String, with its escapes resolved
  int line;
};

/// Drops comments and applies white space control, trim_blocks and lstrip_blocks. The last lexeme is End.
/// Throws TemplateError.
std::vector<Lexeme> lex(std::string_view source);

/// Throws TemplateError.
[[noreturn]] void fail_at(int line, std::string_view problem);

}  // namespace bellows::jinja
