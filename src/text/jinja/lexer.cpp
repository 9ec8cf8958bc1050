#include "text/jinja/lexer.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "text/jinja/template.h"
#include "text/unicode.h"

namespace bellows::jinja {
namespace {

using Kind = Lexeme::Kind;

constexpr std::string_view kSpace = " \t\n\f\v";
constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_char(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

/// Every line ends in \n, except the last.
std::string normalize_lines(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      read_text();
      if (accept("{#")) {
        skip_comment();
      } else if (accept("{{")) {
        read_tag(Kind::OutputOpen, "}}");
      } else if (accept("{%")) {
        read_tag(Kind::BlockOpen, "%}");
      }
    }
    add(Kind::End, "");
    return std::move(lexemes_);
  }

 private:
  [[nodiscard]] char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }
  void skip_space() { take(rest_.find_first_not_of(kSpace)); }
  void add(Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  void read_text() {
    const bool starts_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    size_t tag = rest_.find('{');
    while (tag != kNowhere && peek(tag + 1) != '{' && peek(tag + 1) != '%' && peek(tag + 1) != '#') {
      tag = rest_.find('{', tag + 1);
    }
    std::string_view text = take(tag);
    if (peek(2) == '-') {
      text = text.substr(0, text.find_last_not_of(kSpace) + 1);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool is_indent = text.find_first_not_of(kSpace, line_start) == kNowhere;
      if (is_indent && (line_start > 0 || starts_line)) text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Kind::Text, text);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail_at(line_, "a comment is never closed");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    accept_close("#}");
  }

  bool accept_close(std::string_view close) {
    if ((peek() == '-' || peek() == '+') && rest_.substr(1).starts_with(close)) {
      if (take(3).front() == '-') skip_space();
      return true;
    }
    if (!accept(close)) return false;
    if (close != "}}") accept("\n");
    return true;
  }

  void read_tag(Kind open, std::string_view close) {
    if (!accept("-")) accept("+");
    add(open, "");
    const int first_line = line_;
    int braces = 0;  // inside a dict, }} does not close the tag
    for (skip_space(); braces > 0 || !accept_close(close); skip_space()) {
      if (rest_.empty()) fail_at(first_line, "a tag is never closed");
      braces += peek() == '{' ? 1 : peek() == '}' ? -1 : 0;
      read_lexeme();
    }
    add(Kind::TagClose, close);
  }

  void read_lexeme() {
    if (is_digit(peek())) return read_number();
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_name_char(peek())) {
      return add(Kind::Name, take(std::ranges::find_if_not(rest_, is_name_char) - rest_.begin()));
    }
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(symbol)) return add(Kind::Symbol, symbol);
    }
    if (std::string_view("+-*/%~<>=()[]{},.:|").find(peek()) == kNowhere) {
      fail_at(line_, fmt::format("unexpected character {:?}", rest_.substr(0, first_char(rest_).size)));
    }
    add(Kind::Symbol, take(1));
  }

  void read_number() {
    std::string text;
    const auto read_digits = [&](size_t lead) {
      text += take(lead);
      while (is_digit(peek()) || (peek() == '_' && is_digit(peek(1)) && accept("_"))) text += take(1);
    };
    read_digits(0);
    const size_t whole_size = text.size();
    const bool is_index =
        lexemes_.back().kind == Kind::Symbol && lexemes_.back().text == ".";  // as in pair.0.1
    if (!is_index && peek() == '.' && is_digit(peek(1))) read_digits(1);
    const size_t lead = peek(1) == '+' || peek(1) == '-' ? 2 : 1;
    if ((peek() == 'e' || peek() == 'E') && is_digit(peek(lead))) read_digits(lead);
    add(text.size() == whole_size ? Kind::Integer : Kind::Float, text);
  }

  void read_string() {
    const std::string_view quote = take(1);
    const int first_line = line_;
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(first_line, "a string is never closed");
      if (accept("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    add(Kind::String, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (const size_t index = kLetters.find(peek()); index != kNowhere) {
      take(1);
      text += kMeanings[index];
    } else if (peek() == 'x' || peek() == 'u' || peek() == 'U') {
      const std::string_view letter = take(1);
      append_utf8(text, read_code(letter == "x" ? 2 : letter == "u" ? 4 : 8, 16));
    } else if (peek() >= '0' && peek() <= '7') {
      append_utf8(text, read_code(std::min(rest_.substr(0, 3).find_first_not_of("01234567"), size_t{3}), 8));
    } else if (!accept("\n")) {
      text += '\\';
    }
  }

  char32_t read_code(size_t size, int base) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (static_cast<size_t>(end - digits.data()) != size) fail_at(line_, "a string has a malformed escape");
    return code;
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(normalize_lines(source)).run(); }

void fail_at(int line, std::string_view problem) {
  throw TemplateError(fmt::format("chat template, line {}: {}", line, problem));
}

}  // namespace bellows::jinja
