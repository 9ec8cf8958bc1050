#include "text/jinja/printing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/unicode.h"

namespace bellows::jinja {
namespace {

using Kind = Value::Kind;

/// The shortest text that reads back the same. fmt turns to an exponent where Python does.
std::string float_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

bool has_quoted(const Value& string) { return !string.as_marked().quoted().empty(); }

std::string escape_beyond_ascii(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [code, size, is_cut] = first_char(text);
    if (code < 0x7F) {
      result += text.front();
    } else if (code < 0x10000) {
      result += fmt::format("\\u{:04x}", uint32_t{code});
    } else {
      result += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    }
    text.remove_prefix(size);
  }
  return result;
}

std::string string_repr(std::string_view text) {
  const auto has = [&](char c) { return text.find(c) != std::string_view::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  std::string result(1, quote);
  for (const char c : text) {
    if (c == quote || c == '\\') {
      result += {'\\', c};
    } else if (c == '\n' || c == '\r' || c == '\t') {
      result += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
    } else if (static_cast<uint8_t>(c) < 0x20 || c == 0x7F) {
      result += fmt::format("\\x{:02x}", int{c});
    } else {
      result += c;
    }
  }
  return result + quote;
}

void write_repr(const Value& value, MarkedText& out) {
  std::string_view separator;
  if (value.is(Kind::String)) {
    out.append(string_repr(value.as_string()), has_quoted(value));
  } else if (value.is_sequence()) {
    out.append(value.is(Kind::List) ? "[" : "(");
    for (const Value& item : value.as_items()) {
      out.append(std::exchange(separator, ", "));
      write_repr(item, out);
    }
    out.append(value.is(Kind::List) ? "]" : value.as_items().size() == 1 ? ",)" : ")");
  } else if (value.is(Kind::Dict)) {
    out.append("{");
    for (const auto& [key, item] : value.as_entries()) {
      out.append(std::exchange(separator, ", "));
      write_repr(key, out);
      out.append(": ");
      write_repr(item, out);
    }
    out.append("}");
  } else {
    out.append(value.is_defined() ? to_text(value).text() : "Undefined");
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  MarkedText take() { return std::move(out_); }

  void write(const Value& value) {
    if (value.is(Kind::String)) {
      const std::string escaped = escape_json(value.as_string());
      out_.append('"' + (style_.ensure_ascii ? escape_beyond_ascii(escaped) : escaped) + '"',
                  has_quoted(value));
    } else if (value.is_sequence()) {
      write_all("[", value.as_items(), "]");
    } else if (value.is(Kind::Dict)) {
      write_all("{", style_.sort_keys ? sorted(value.as_entries()) : value.as_entries(), "}");
    } else {
      out_.append(scalar_text(value));
    }
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is(Kind::None)) return "null";
    if (value.is(Kind::Boolean)) return value.is_true() ? "true" : "false";
    require(value.is_number() || value.is(Kind::BigInteger), "{} cannot be written as JSON",
            value.type_name());
    if (value.is(Kind::Float) && !std::isfinite(value.as_real())) {
      return std::isnan(value.as_real()) ? "NaN" : value.as_real() > 0 ? "Infinity" : "-Infinity";
    }
    return to_text(value).text();
  }

  static Entries sorted(Entries entries) {
    std::ranges::stable_sort(entries, is_less, &Entries::value_type::first);
    return entries;
  }

  void write(const Entries::value_type& entry) {
    write(entry.first.is(Kind::String) ? entry.first : Value::string(scalar_text(entry.first)));
    out_.append(style_.key_separator, true);
    write(entry.second);
  }

  void write_all(std::string_view open, const auto& parts, std::string_view close) {
    out_.append(open);
    ++depth_;
    for (const auto& part : parts) {
      if (&part != parts.data()) out_.append(style_.item_separator, true);
      break_line();
      write(part);
      check_size(out_.size());
    }
    --depth_;
    if (!parts.empty()) break_line();
    out_.append(close);
  }

  void break_line() {
    if (!style_.indent) return;
    check_size(out_.size() + (depth_ * style_.indent->size()));
    out_.append("\n");
    for (size_t i = 0; i < depth_; ++i) out_.append(*style_.indent, true);
  }

  const JsonStyle& style_;
  MarkedText out_;
  size_t depth_ = 0;
};

}  // namespace

MarkedText to_text(const Value& value) {
  switch (value.kind()) {
    case Kind::Undefined:
      return {};
    case Kind::None:
      return MarkedText("None");
    case Kind::Boolean:
      return MarkedText(value.is_true() ? "True" : "False");
    case Kind::Integer:
      return MarkedText(std::to_string(value.as_integer()));
    case Kind::BigInteger:
      return MarkedText(value.as_digits());
    case Kind::Float:
      return MarkedText(float_text(value.as_real()));
    case Kind::String:
      return value.as_marked();
    case Kind::Namespace:
    case Kind::Function:
      fail("{} cannot be printed", value.type_name());
    default:
      break;
  }
  MarkedText text;
  write_repr(value, text);
  return text;
}

MarkedText to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return writer.take();
}

std::string escape_json(std::string_view text) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  std::string result;
  for (const char c : text) {
    if (const size_t index = kEscaped.find(c); index != std::string_view::npos) {
      result += {'\\', kLetters[index]};
    } else if (static_cast<uint8_t>(c) < 0x20) {
      result += fmt::format("\\u{:04x}", int{c});
    } else {
      result += c;
    }
  }
  return result;
}

}  // namespace bellows::jinja
