#include "text/jinja/value.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/numeric.h"

namespace bellows::jinja {
namespace {

constexpr size_t kMaxBytes = 256 * kMiB;
constexpr size_t kItemWeight = 32;
constexpr int kMaxNesting = 2 * kMaxJsonDepth;

bool same_entries(const Entries& left, const Entries& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = find_entry(right, entry.first);
           return other != nullptr && *other == entry.second;
         });
}

}  // namespace

void check_size(size_t bytes) {
  require(bytes <= kMaxBytes, "a value is larger than {} MiB", kMaxBytes / kMiB);
}

void check_count(size_t items) { check_size(std::min(items, kMaxBytes) * kItemWeight); }

/// Its limits bound the stack and the time of everything that walks a value.
struct Value::Container {
  Items items;
  Entries entries;
  size_t weight = 0;
  int nesting = 1;

  void count(const Value& part) {
    weight += kItemWeight + part.weight();
    check_size(weight);
    if (const Container* inner = part.container()) nesting = std::max(nesting, inner->nesting + 1);
    require(nesting <= kMaxNesting, "a value nests deeper than {} levels", kMaxNesting);
  }
};

Value Value::big_integer(std::string digits) {
  return {Kind::BigInteger, std::make_shared<const MarkedText>(std::move(digits))};
}

Value Value::string(MarkedText text) {
  check_size(text.size());
  return {Kind::String, std::make_shared<const MarkedText>(std::move(text))};
}

Value Value::sequence(Kind kind, Items items) {
  Container container{.items = std::move(items)};
  for (const Value& item : container.items) container.count(item);
  return {kind, std::make_shared<const Container>(std::move(container))};
}

Value Value::dict(Entries entries) {
  Container container{.entries = std::move(entries)};
  for (const auto& [key, value] : container.entries) {
    container.count(key);
    container.count(value);
  }
  return {Kind::Dict, std::make_shared<const Container>(std::move(container))};
}

Value Value::function(Callable body) {
  return {Kind::Function, std::make_shared<const Callable>(std::move(body))};
}

Value Value::from_json(const Json& json) {
  if (json.is_string()) return string(MarkedText::quote(json.get<std::string>()));
  if (json.is_boolean()) return boolean(json.get<bool>());
  if (json.is_number_float()) return real(json.get<double>());
  if (is_big_integer(json)) return big_integer(big_integer_text(json));
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return big_integer(std::to_string(json.get<uint64_t>()));
  }
  if (json.is_number()) return integer(json.get<int64_t>());
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(from_json(item));
    return list(std::move(items));
  }
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(string(MarkedText::quote(key)), from_json(value));
    }
    return dict(std::move(entries));
  }
  return none();
}

bool Value::is_true() const {
  if (is_number()) return as_real() != 0;
  if (is(Kind::String) || container() != nullptr) return weight() != 0;
  return !is_absent();
}

std::string_view Value::type_name() const {
  constexpr std::array kNames{"an undefined value",
                              "none",
                              "a boolean",
                              "an integer",
                              "a float",
                              "a string",
                              "a list",
                              "a tuple",
                              "a dict",
                              "a namespace",
                              "a function",
                              "an integer beyond 64 bits"};
  return kNames[static_cast<size_t>(kind_)];
}

int64_t Value::as_integer() const {
  expect(is_whole(), "an integer");
  return std::get<int64_t>(data_);
}

double Value::as_real() const {
  expect(is_number(), "a number");
  return is_whole() ? static_cast<double>(as_integer()) : std::get<double>(data_);
}

const MarkedText& Value::as_marked() const {
  expect(is(Kind::String), "a string");
  return *std::get<std::shared_ptr<const MarkedText>>(data_);
}

const std::string& Value::as_digits() const {
  expect(is(Kind::BigInteger), "an integer beyond 64 bits");
  return std::get<std::shared_ptr<const MarkedText>>(data_)->text();
}

const Items& Value::as_items() const {
  expect(is_sequence(), "a list");
  return container()->items;
}

const Entries& Value::as_entries() const {
  expect(is(Kind::Dict), "a dict");
  return container()->entries;
}

Entries& Value::as_members() const {
  expect(is(Kind::Namespace), "a namespace");
  return *std::get<Entries*>(data_);
}

const Callable& Value::as_function() const {
  expect(is(Kind::Function), "a function");
  return *std::get<std::shared_ptr<const Callable>>(data_);
}

size_t Value::weight() const {
  const Container* parts = container();
  return parts != nullptr ? parts->weight : shallow_weight();
}

size_t Value::shallow_weight() const {
  if (const Container* parts = container())
    return (parts->items.size() + parts->entries.size()) * kItemWeight;
  return is(Kind::String) ? as_string().size() : 0;
}

bool Value::operator==(const Value& other) const {
  if (is_whole() && other.is_whole()) return as_integer() == other.as_integer();
  if (is_number() && other.is_number()) return as_real() == other.as_real();
  if (kind_ != other.kind_) return false;
  if (data_ == other.data_) return true;
  if (is(Kind::String)) return as_string() == other.as_string();
  if (is(Kind::BigInteger)) return as_digits() == other.as_digits();
  if (is_sequence()) return as_items() == other.as_items();
  return is(Kind::Dict) && same_entries(as_entries(), other.as_entries());
}

const Value::Container* Value::container() const {
  const auto* pointer = std::get_if<std::shared_ptr<const Container>>(&data_);
  return pointer != nullptr ? pointer->get() : nullptr;
}

void Value::expect(bool is_right_kind, std::string_view wanted) const {
  if (!is_right_kind) fail("expected {} but found {}", wanted, type_name());
}

const Value* find_entry(const Entries& entries, const Value& key) {
  const auto found = std::ranges::find(entries, key, &Entries::value_type::first);
  return found == entries.end() ? nullptr : &found->second;
}

void set_entry(Entries& entries, const Value& key, Value value) {
  const auto found = std::ranges::find(entries, key, &Entries::value_type::first);
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  if (position < positional.size()) return positional[position];
  for (const auto& [key, value] : named) {
    if (key == name) return value;
  }
  return fallback;
}

}  // namespace bellows::jinja
