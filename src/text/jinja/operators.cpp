#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace bellows::jinja {
namespace {

using Kind = Value::Kind;

void require_fit(bool fits) { require(fits, "an integer result needs more than 64 bits"); }

int64_t multiply(int64_t left, int64_t right) {
  int64_t result = 0;
  require_fit(!__builtin_mul_overflow(left, right, &result));
  return result;
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t half = power(base, exponent / 2);
  return multiply(multiply(half, half), exponent % 2 == 1 ? base : 1);
}

int64_t compute_whole(std::string_view op, int64_t left, int64_t right) {
  if (op == "*") return multiply(left, right);
  if (op == "**") return power(left, right);
  if (op == "+" || op == "-") {
    int64_t result = 0;
    require_fit(op == "+" ? !__builtin_add_overflow(left, right, &result)
                          : !__builtin_sub_overflow(left, right, &result));
    return result;
  }
  require(right != 0, "division by zero");
  if (right == -1) return op == "%" ? 0 : multiply(left, -1);
  // Python rounds a quotient down, not towards zero.
  const bool rounds_up = left % right != 0 && (left < 0) != (right < 0);
  if (op == "%") return (left % right) + (rounds_up ? right : 0);
  return (left / right) - (rounds_up ? 1 : 0);
}

double compute_real(std::string_view op, double left, double right) {
  if (op == "+") return left + right;
  if (op == "-") return left - right;
  if (op == "*") return left * right;
  if (op == "**") return std::pow(left, right);
  require(right != 0, "division by zero");
  if (op == "/") return left / right;
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == "%" ? remainder : std::round((left - remainder) / right);
}

Value concatenate(const Value& left, const Value& right) {
  MarkedText text = to_text(left);
  text.append(to_text(right));
  return Value::string(std::move(text));
}

Value repeat(const Value& value, int64_t times) {
  if (!value.is_true()) return value;
  const auto count = static_cast<size_t>(std::max<int64_t>(times, 0));
  check_size(count);
  check_size(count * value.weight());
  if (value.is(Kind::String)) {
    MarkedText text;
    for (size_t i = 0; i < count; ++i) text.append(value.as_marked());
    return Value::string(std::move(text));
  }
  Items items;
  for (size_t i = 0; i < count; ++i)
    items.insert(items.end(), value.as_items().begin(), value.as_items().end());
  return Value::sequence(value.kind(), std::move(items));
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::String))
    return find_text(container.as_string(), item.as_string(), 0) != std::string::npos;
  if (container.is(Kind::Dict)) return find_entry(container.as_entries(), item) != nullptr;
  return container.is_defined() && std::ranges::count(container.as_items(), item) > 0;
}

struct Stride {
  int64_t first;
  int64_t step;
  int64_t count;
};

Stride resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& step_value) {
  const int64_t step = step_value.is_absent() ? 1 : std::clamp(step_value.as_integer(), -size - 1, size + 1);
  require(step != 0, "a slice's step cannot be zero");
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto place = [&](const Value& index, int64_t fallback) {
    if (index.is_absent()) return fallback;
    return std::clamp(index.as_integer() + (index.as_integer() < 0 ? size : 0), low, high);
  };
  const int64_t first = place(start, step > 0 ? low : high);
  const int64_t last = place(stop, step > 0 ? high : low);
  const int64_t distance = step > 0 ? last - first : first - last;
  return {first, step, distance > 0 ? ((distance - 1) / std::abs(step)) + 1 : 0};
}

/// The offset that is `chars` characters on from `offset`.
size_t advance(std::string_view text, size_t offset, int64_t chars) {
  for (; chars > 0; --chars) offset += first_char(text.substr(offset)).size;
  return offset;
}

MarkedText take_chars(const MarkedText& text, int64_t first, int64_t count) {
  if (count == 0) return {};
  const size_t begin = advance(text.text(), 0, first);
  return text.slice(begin, advance(text.text(), begin, count));
}

Items take_items(const Items& items, const Stride& stride) {
  Items taken;
  for (int64_t i = 0; i < stride.count; ++i) taken.push_back(items[stride.first + (i * stride.step)]);
  return taken;
}

}  // namespace

Value compute(std::string_view op, const Value& left, const Value& right) {
  const auto repeats = [](const Value& value) { return value.is(Kind::String) || value.is_sequence(); };
  if (op == "~" || (op == "+" && left.is(Kind::String) && right.is(Kind::String)))
    return concatenate(left, right);
  if (op == "+" && left.is_sequence() && left.kind() == right.kind()) {
    Items items = left.as_items();
    items.insert(items.end(), right.as_items().begin(), right.as_items().end());
    return Value::sequence(left.kind(), std::move(items));
  }
  if (op == "*" && repeats(left) && right.is_whole()) return repeat(left, right.as_integer());
  if (op == "*" && left.is_whole() && repeats(right)) return repeat(right, left.as_integer());
  require(left.is_number() && right.is_number(), "'{}' is not supported between {} and {}", op,
          left.type_name(), right.type_name());
  if (left.is_whole() && right.is_whole() && op != "/" && (op != "**" || right.as_integer() >= 0)) {
    return Value::integer(compute_whole(op, left.as_integer(), right.as_integer()));
  }
  return Value::real(compute_real(op, left.as_real(), right.as_real()));
}

Value negate(const Value& value) {
  if (value.is(Kind::BigInteger)) {
    const std::string& digits = value.as_digits();
    return Value::big_integer(digits.starts_with('-') ? digits.substr(1) : '-' + digits);
  }
  return value.is_whole() ? Value::integer(multiply(value.as_integer(), -1)) : Value::real(-value.as_real());
}

bool compare(std::string_view op, const Value& left, const Value& right) {
  if (op == "==") return left == right;
  if (op == "!=") return left != right;
  if (op == "in") return contains(right, left);
  if (op == "not in") return !contains(right, left);
  const bool holds_strictly = op.front() == '<' ? is_less(left, right) : is_less(right, left);
  return holds_strictly || (op.ends_with('=') && left == right);
}

bool is_less(const Value& left, const Value& right) {
  if (left.is_whole() && right.is_whole()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_real() < right.as_real();
  if (left.is(Kind::String) && right.is(Kind::String)) return left.as_string() < right.as_string();
  require(left.is_sequence() && left.kind() == right.kind(), "{} and {} have no order", left.type_name(),
          right.type_name());
  const auto [a, b] = std::ranges::mismatch(left.as_items(), right.as_items());
  return b != right.as_items().end() && (a == left.as_items().end() || is_less(*a, *b));
}

Value get_item(const Value& object, const Value& key) {
  if (!object.is_defined()) fail("an undefined value has no item {:?}", to_text(key).text());
  if (object.is(Kind::Dict) || object.is(Kind::Namespace)) {
    const Value* found = find_entry(object.is(Kind::Dict) ? object.as_entries() : object.as_members(), key);
    return found != nullptr ? *found : Value();
  }
  if (!key.is_whole() || !(object.is_sequence() || object.is(Kind::String))) return {};
  const int64_t size = length_of(object);
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return object.is_sequence() ? object.as_items()[index]
                              : Value::string(take_chars(object.as_marked(), index, 1));
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  require(object.is_sequence() || object.is(Kind::String), "{} cannot be sliced", object.type_name());
  const Stride stride = resolve_slice(length_of(object), start, stop, step);
  if (object.is_sequence()) return Value::sequence(object.kind(), take_items(object.as_items(), stride));
  if (stride.step == 1) return Value::string(take_chars(object.as_marked(), stride.first, stride.count));
  return join(take_items(iterate(object), stride), {});
}

Items iterate(const Value& value) {
  Items items;
  if (value.is(Kind::String)) {
    check_count(length_of(value));
    for (size_t begin = 0, end = 0; begin < value.as_string().size(); begin = end) {
      end = advance(value.as_string(), begin, 1);
      items.push_back(Value::string(value.as_marked().slice(begin, end)));
    }
  } else if (value.is(Kind::Dict)) {
    for (const auto& entry : value.as_entries()) items.push_back(entry.first);
  } else if (value.is_defined()) {
    items = value.as_items();
  }
  return items;
}

Items pairs_of(const Value& dict) {
  Items pairs;
  for (const auto& [key, value] : dict.as_entries()) pairs.push_back(Value::tuple({key, value}));
  return pairs;
}

Value dict_of_alternating(const Items& items) {
  Entries entries;
  for (size_t i = 0; i + 1 < items.size(); i += 2) set_entry(entries, items[i], items[i + 1]);
  return Value::dict(std::move(entries));
}

int64_t length_of(const Value& value) {
  if (value.is(Kind::String)) return count_chars(value.as_string());
  if (value.is(Kind::Dict)) return std::ssize(value.as_entries());
  return value.is_defined() ? std::ssize(value.as_items()) : 0;
}

}  // namespace bellows::jinja
