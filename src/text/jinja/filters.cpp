#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace bellows::jinja {
namespace {

using Kind = Value::Kind;

/// Follows a path such as "function.name"; an absent path leads to the item itself.
Value follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is(Kind::String)) return get_item(item, path);
  for (const Value& key : split(path.as_marked(), Value::string("."))) item = get_item(item, key);
  return item;
}

Items attributes(const Value& subject, const Value& path) {
  Items items = iterate(subject);
  for (Value& item : items) item = follow(item, path);
  return items;
}

Arguments without_first(const Arguments& arguments, size_t count) {
  const Items& given = arguments.positional;
  return {Items(given.begin() + static_cast<ptrdiff_t>(std::min(count, given.size())), given.end()),
          arguments.named};
}

/// Each item beside the key that it is ordered by.
Entries with_keys(const Items& items, const Value& path, const Value& case_sensitive) {
  Entries keyed;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    const bool folds = key.is(Kind::String) && !case_sensitive.is_true();
    keyed.emplace_back(folds ? change_case(key.as_marked(), LetterCase::Lower) : key, item);
  }
  return keyed;
}

Value sorted(Entries keyed, bool is_reversed) {
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return is_reversed ? is_less(b.first, a.first) : is_less(a.first, b.first);
  });
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return Value::list(std::move(items));
}

Value unique(const Entries& keyed) {
  constexpr size_t kMaxDistinct = 4096;  // each item is compared with all that were kept
  Entries seen;
  Items items;
  for (const auto& entry : keyed) {
    if (find_entry(seen, entry.first) != nullptr) continue;
    require(seen.size() < kMaxDistinct, "the filter unique is limited to {} results", kMaxDistinct);
    seen.push_back(entry);
    items.push_back(entry.second);
  }
  return Value::list(std::move(items));
}

/// select, reject, selectattr and rejectattr.
Value select(std::string_view name, const Value& subject, const Arguments& arguments) {
  const size_t test_position = name.ends_with("attr") ? 1 : 0;
  const Value path = test_position == 1 ? arguments.get(0, "attribute") : Value();
  const Value test = arguments.get(test_position, "test");
  const Arguments test_arguments = without_first(arguments, test_position + 1);
  Items kept;
  for (const Value& item : subject.is_true() ? iterate(subject) : Items()) {
    const Value tested = follow(item, path);
    const bool passes =
        test.is_defined() ? apply_test(test.as_string(), tested, test_arguments) : tested.is_true();
    if (passes == name.starts_with("select")) kept.push_back(item);
  }
  return Value::list(std::move(kept));
}

Value map(const Value& subject, const Arguments& arguments) {
  Items items = subject.is_true() ? iterate(subject) : Items();
  const Arguments filter_arguments = without_first(arguments, 1);
  size_t weight = 0;
  for (Value& item : items) {
    if (arguments.positional.empty()) {
      item = follow(item, arguments.get("attribute"));
      if (!item.is_defined()) item = arguments.get("default");
    } else {
      item = apply_filter(arguments.positional.front().as_string(), item, filter_arguments);
    }
    check_size(weight += item.weight());
  }
  return Value::list(std::move(items));
}

Value sum(const Value& subject, const Arguments& arguments) {
  Value total = arguments.get(1, "start", Value::integer(0));
  for (const Value& item : attributes(subject, arguments.get(0, "attribute")))
    total = compute("+", total, item);
  return total;
}

std::optional<Value> filter_collection(std::string_view name, const Value& subject,
                                       const Arguments& arguments) {
  const auto keyed = [&](size_t first) {
    return with_keys(iterate(subject), arguments.get(first + 1, "attribute"),
                     arguments.get(first, "case_sensitive"));
  };
  const auto at = [](const Value& items, int64_t index) { return get_item(items, Value::integer(index)); };
  if (name == "length" || name == "count") return Value::integer(length_of(subject));
  if (name == "list") return Value::list(iterate(subject));
  if (name == "items") return Value::list(subject.is_defined() ? pairs_of(subject) : Items());
  if (name == "first" || name == "last") return at(Value::list(iterate(subject)), name == "first" ? 0 : -1);
  if (name == "reverse") {
    return get_slice(subject.is(Kind::String) ? subject : Value::list(iterate(subject)), {}, {},
                     Value::integer(-1));
  }
  if (name == "join")
    return join(attributes(subject, arguments.get(1, "attribute")), to_text(arguments.get(0, "d")));
  if (name == "sort") return sorted(keyed(1), arguments.get(0, "reverse").is_true());
  if (name == "min" || name == "max") return at(sorted(keyed(0), name == "max"), 0);
  if (name == "unique") return unique(keyed(0));
  if (name == "dictsort") {
    const Value by = Value::integer(arguments.get(1, "by") == Value::string("value") ? 1 : 0);
    return sorted(with_keys(pairs_of(subject), by, arguments.get(0, "case_sensitive")),
                  arguments.get(2, "reverse").is_true());
  }
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return select(name, subject, arguments);
  }
  if (name == "map") return map(subject, arguments);
  if (name == "sum") return sum(subject, arguments);
  return std::nullopt;
}

/// An indentation given as a width or as a string.
MarkedText indentation(const Value& width) {
  return to_text(width.is(Kind::String) ? width : compute("*", Value::string(" "), width));
}

Value indent(MarkedText text, const Arguments& arguments) {
  const MarkedText margin = indentation(arguments.get(0, "width", Value::integer(4)));
  const bool indents_first = arguments.get(1, "first").is_true();
  const bool indents_blank = arguments.get(2, "blank").is_true();
  text.append("\n");
  const Items lines = split_lines(text);
  MarkedText result;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) result.append("\n");
    if (is_first ? indents_first : line.is_true() || indents_blank) result.append(margin);
    result.append(line.as_marked());
    check_size(result.size());
  }
  return Value::string(std::move(result));
}

Value escape_html(const Value& subject) {
  Value text = Value::string(to_text(subject));
  for (const auto& [plain, entity] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&#34;"}, {"'", "&#39;"}}) {
    text = replace(text.as_marked(), Value::string(plain), Value::string(entity), -1);
  }
  return text;
}

Value tojson(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.sort_keys = arguments.get(3, "sort_keys").is_true(),
                  .ensure_ascii = arguments.get(0, "ensure_ascii").is_true()};
  if (const Value width = arguments.get(1, "indent"); !width.is_absent()) {
    style.indent = indentation(width).text();
    style.item_separator = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_absent()) {
    style.item_separator = get_item(separators, Value::integer(0)).as_string();
    style.key_separator = get_item(separators, Value::integer(1)).as_string();
  }
  return Value::string(to_json(subject, style));
}

std::optional<Value> filter_text(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "string" || name == "safe")
    return subject.is(Kind::String) ? subject : Value::string(to_text(subject));
  if (name == "trim") return Value::string(strip(to_text(subject), arguments.get(0, "chars")));
  if (name == "tojson") return tojson(subject, arguments);
  if (name == "indent") return indent(to_text(subject), arguments);
  if (name == "escape" || name == "e") return escape_html(subject);
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "title" || name == "replace") {
    return call_method(name, Value::string(to_text(subject)), arguments);
  }
  return std::nullopt;
}

std::optional<double> read_real(const Value& subject) {
  if (subject.is_number()) return subject.as_real();
  if (!subject.is(Kind::String)) return std::nullopt;
  std::string_view text = trim(subject.as_string());
  if (text.starts_with('+')) text.remove_prefix(1);
  double real = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), real);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(real) : std::nullopt;
}

Value to_integer(const Value& subject, const Value& fallback) {
  if (subject.is(Kind::Integer) || subject.is(Kind::BigInteger)) return subject;
  const auto real = read_real(subject);
  if (!real || std::isnan(*real)) return fallback;
  require(std::abs(*real) <= 0x1p53, "the filter int is limited to 53 bits");
  return Value::integer(static_cast<int64_t>(*real));
}

Value round(const Value& subject, const Arguments& arguments) {
  const int64_t digits = arguments.get(0, "precision", Value::integer(0)).as_integer();
  require(digits >= 0 && digits < 100, "the filter round supports 0 to 99 digits");
  const Value method = arguments.get(1, "method", Value::string("common"));
  if (method.as_string() == "common") {
    if (subject.is_whole()) return subject;
    return Value::real(
        read_real(Value::string(fmt::format("{:.{}f}", subject.as_real(), digits))).value_or(0));
  }
  const double scale = std::pow(10.0, static_cast<double>(digits));
  const double scaled = subject.as_real() * scale;
  return Value::real((method.as_string() == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale);
}

std::optional<Value> filter_number(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "abs") return subject.as_real() < 0 ? negate(subject) : subject;
  if (name == "int") return to_integer(subject, arguments.get(0, "default", Value::integer(0)));
  if (name == "round") return round(subject, arguments);
  if (name == "float") {
    const auto real = read_real(subject);
    return real ? Value::real(*real) : arguments.get(0, "default", Value::real(0));
  }
  return std::nullopt;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "default" || name == "d") {
    const bool stands = arguments.get(1, "boolean").is_true() ? subject.is_true() : subject.is_defined();
    return stands ? subject : arguments.get(0, "default_value", Value::string(""));
  }
  for (const auto group : {filter_text, filter_collection, filter_number}) {
    if (auto result = group(name, subject, arguments)) return std::move(*result);
  }
  fail("the filter {:?} is not supported", name);
}

}  // namespace bellows::jinja
