#include "text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/template.h"

namespace bellows::jinja {
namespace {

using Kind = Value::Kind;

std::optional<bool> test_kind(std::string_view name, const Value& value) {
  if (name == "defined") return value.is_defined();
  if (name == "undefined") return !value.is_defined();
  if (name == "none") return value.is(Kind::None);
  if (name == "boolean") return value.is(Kind::Boolean);
  if (name == "true" || name == "false")
    return value.is(Kind::Boolean) && value.is_true() == (name == "true");
  if (name == "integer") return value.is(Kind::Integer) || value.is(Kind::BigInteger);
  if (name == "float") return value.is(Kind::Float);
  if (name == "number") return value.is_number() || value.is(Kind::BigInteger);
  if (name == "string") return value.is(Kind::String);
  if (name == "mapping") return value.is(Kind::Dict);
  if (name == "callable") return value.is(Kind::Function) || !value.is_defined();
  if (name == "iterable" || name == "sequence") {
    return value.is_sequence() || value.is(Kind::String) || value.is(Kind::Dict) || !value.is_defined();
  }
  return std::nullopt;
}

/// The operator that a test stands for, or "".
std::string_view operator_of(std::string_view test) {
  constexpr std::array<std::array<std::string_view, 3>, 7> kSpellings{{{"==", "eq", "equalto"},
                                                                       {"!=", "ne"},
                                                                       {"<", "lt", "lessthan"},
                                                                       {"<=", "le"},
                                                                       {">", "gt", "greaterthan"},
                                                                       {">=", "ge"},
                                                                       {"in"}}};
  for (const auto& spellings : kSpellings) {
    if (!test.empty() && std::ranges::count(spellings, test) > 0) return spellings.front();
  }
  return "";
}

bool divides(const Value& divisor, const Value& value) { return !compute("%", value, divisor).is_true(); }

/// startswith and endswith take one string or a tuple of them.
Value has_affix(std::string_view text, const Value& affixes, Side side) {
  return Value::boolean(std::ranges::any_of(
      affixes.is_sequence() ? affixes.as_items() : Items{affixes}, [&](const Value& affix) {
        return side == Side::Left ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string());
      }));
}

Value find_char_index(std::string_view text, const Value& wanted) {
  const size_t offset = find_text(text, wanted.as_string(), 0);
  return Value::integer(offset == std::string_view::npos ? -1 : count_chars(text.substr(0, offset)));
}

Value split_from_right(const MarkedText& text, const Value& separator, int64_t limit) {
  Items pieces = split(text, separator);
  if (limit < 0 || limit + 1 >= std::ssize(pieces)) return Value::list(std::move(pieces));
  const auto kept = pieces.end() - limit;
  pieces.front() = join(Items(pieces.begin(), kept), separator.as_marked());
  pieces.erase(pieces.begin() + 1, kept);
  return Value::list(std::move(pieces));
}

Value format(const MarkedText& text, const Arguments& arguments) {
  const Items pieces = split(text, Value::string("{}"));
  require(pieces.size() <= arguments.positional.size() + 1, "format() has too few arguments");
  Items parts;
  for (size_t i = 0; i < pieces.size(); ++i) {
    require(pieces[i].as_string().find_first_of("{}") == std::string::npos,
            "format() supports only the field {{}}");
    if (i > 0) parts.push_back(arguments.positional[i - 1]);
    parts.push_back(pieces[i]);
  }
  return join(parts, {});
}

std::optional<Value> call_string_method(std::string_view name, const MarkedText& text,
                                        const Arguments& arguments) {
  const Value first = arguments.get(0, "sep");
  const auto limit = [&](size_t position) {
    return arguments.get(position, "maxsplit", Value::integer(-1)).as_integer();
  };
  if (name == "startswith" || name == "endswith" || name == "find" || name == "count") {
    require(arguments.positional.size() == 1, "{}() is supported with one argument only", name);
  }
  if (name == "startswith") return has_affix(text.text(), first, Side::Left);
  if (name == "endswith") return has_affix(text.text(), first, Side::Right);
  if (name == "find") return find_char_index(text.text(), first);
  if (name == "count") return Value::integer(std::ssize(split(text, first)) - 1);
  if (name == "strip") return Value::string(strip(text, first));
  if (name == "lstrip") return Value::string(strip(text, first, Side::Left));
  if (name == "rstrip") return Value::string(strip(text, first, Side::Right));
  if (name == "split") return Value::list(split(text, first, limit(1)));
  if (name == "rsplit") return split_from_right(text, first, limit(1));
  if (name == "splitlines") return Value::list(split_lines(text));
  if (name == "replace") return replace(text, first, arguments.get(1, "new"), limit(2));
  if (name == "join") return join(iterate(first), text);
  if (name == "format") return format(text, arguments);
  if (name == "lower") return change_case(text, LetterCase::Lower);
  if (name == "upper") return change_case(text, LetterCase::Upper);
  if (name == "capitalize") return change_case(text, LetterCase::Capitalized);
  if (name == "title") return change_case(text, LetterCase::Title);
  return std::nullopt;
}

std::optional<Value> call_dict_method(std::string_view name, const Value& dict, const Arguments& arguments) {
  if (name == "items") return Value::list(pairs_of(dict));
  if (name == "keys") return Value::list(iterate(dict));
  if (name == "values") {
    Items values;
    for (const auto& entry : dict.as_entries()) values.push_back(entry.second);
    return Value::list(std::move(values));
  }
  if (name == "get") {
    const Value* found = find_entry(dict.as_entries(), arguments.get(0, "key"));
    return found != nullptr ? *found : arguments.get(1, "default", Value::none());
  }
  return std::nullopt;
}

Value range(const Arguments& arguments) {
  constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox
  const Items& given = arguments.positional;
  require(!given.empty() && given.size() <= 3, "range() takes one to three arguments");
  const int64_t stop = given[given.size() > 1 ? 1 : 0].as_integer();
  const int64_t step = given.size() > 2 ? given[2].as_integer() : 1;
  require(step != 0, "range() cannot step by zero");
  Items items;
  for (int64_t i = given.size() > 1 ? given[0].as_integer() : 0; step > 0 ? i < stop : i > stop;) {
    require(items.size() < kMaxRange, "range() is limited to {} items", kMaxRange);
    items.push_back(Value::integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value::list(std::move(items));
}

Value raise_exception(const Arguments& arguments) {
  throw TemplateError(to_text(arguments.get(0, "message")).text());
}

Value strftime_now(const Arguments& arguments) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  const Value pattern = arguments.get(0, "format");
  MarkedText result;
  result.append({text.data(), std::strftime(text.data(), text.size(), pattern.as_string().c_str(), &local)},
                !pattern.as_marked().quoted().empty());
  return Value::string(std::move(result));
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const auto result = test_kind(name, subject)) return *result;
  const Value other = arguments.get(0, "other");
  if (const std::string_view op = operator_of(name); !op.empty()) return compare(op, subject, other);
  if (name == "sameas") return subject.kind() == other.kind() && subject == other;
  if (name == "divisibleby") return divides(other, subject);
  if (name == "even" || name == "odd") return divides(Value::integer(2), subject) == (name == "even");
  fail("the test {:?} is not supported", name);
}

std::optional<Value> call_method(std::string_view name, const Value& self, const Arguments& arguments) {
  if (self.is(Kind::String)) return call_string_method(name, self.as_marked(), arguments);
  if (self.is(Kind::Dict)) return call_dict_method(name, self, arguments);
  return std::nullopt;
}

Value global_function(std::string_view name) {
  if (name == "range") return Value::function(range);
  if (name == "dict")
    return Value::function([](const Arguments& given) { return Value::dict(entries_of(given)); });
  if (name == "raise_exception") return Value::function(raise_exception);
  if (name == "strftime_now") return Value::function(strftime_now);
  return {};
}

Entries entries_of(const Arguments& arguments) {
  Entries entries = arguments.positional.empty() ? Entries() : arguments.positional.front().as_entries();
  for (const auto& [name, value] : arguments.named) set_entry(entries, Value::string(name), value);
  return entries;
}

}  // namespace bellows::jinja
