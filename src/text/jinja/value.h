#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/json.h"
#include "text/marked_text.h"

namespace bellows::jinja {

class Value;
struct Arguments;

using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // in order of insertion, with no key twice
using Callable = std::function<Value(const Arguments&)>;

/// Throws Error if a value of this many bytes, or items, would be too large.
void check_size(size_t bytes);
void check_count(size_t items);

/// A Python value as a template sees it. Copies are cheap, and only a namespace can change.
class Value {
 public:
  enum class Kind : uint8_t {
    Undefined,
    None,
    Boolean,
    Integer,
    Float,
    String,
    List,
    Tuple,
    Dict,
    Namespace,
    Function,
    BigInteger,  // beyond 64 bits: it can be printed and compared for equality, but not computed with
  };

  Value() = default;
  static Value none() { return {Kind::None, {}}; }
  static Value boolean(bool value) { return {Kind::Boolean, int64_t{value}}; }
  static Value integer(int64_t value) { return {Kind::Integer, value}; }
  static Value big_integer(std::string digits);
  static Value real(double value) { return {Kind::Float, value}; }
  static Value string(MarkedText text);
  static Value string(std::string_view own) { return string(MarkedText(std::string(own))); }
  static Value list(Items items) { return sequence(Kind::List, std::move(items)); }
  static Value tuple(Items items) { return sequence(Kind::Tuple, std::move(items)); }
  static Value sequence(Kind kind, Items items);
  static Value dict(Entries entries);
  /// The members stay with their owner, so a namespace that holds itself leaks nothing.
  static Value name_space(Entries& members) { return {Kind::Namespace, &members}; }
  static Value function(Callable body);
  /// Its strings count as quoted.
  static Value from_json(const Json& json);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_defined() const { return !is(Kind::Undefined); }
  [[nodiscard]] bool is_absent() const { return is(Kind::Undefined) || is(Kind::None); }
  [[nodiscard]] bool is_whole() const { return is(Kind::Integer) || is(Kind::Boolean); }
  [[nodiscard]] bool is_number() const { return is_whole() || is(Kind::Float); }
  [[nodiscard]] bool is_sequence() const { return is(Kind::List) || is(Kind::Tuple); }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] std::string_view type_name() const;

  // These throw Error for a value of another kind.
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_real() const;
  [[nodiscard]] const MarkedText& as_marked() const;
  [[nodiscard]] const std::string& as_string() const { return as_marked().text(); }
  [[nodiscard]] const std::string& as_digits() const;
  [[nodiscard]] const Items& as_items() const;
  [[nodiscard]] const Entries& as_entries() const;
  [[nodiscard]] Entries& as_members() const;
  [[nodiscard]] const Callable& as_function() const;

  /// Roughly the bytes that it takes to write the value out. A part that it holds twice counts twice.
  [[nodiscard]] size_t weight() const;
  /// The same, without what its items hold.
  [[nodiscard]] size_t shallow_weight() const;

  bool operator==(const Value& other) const;

 private:
  struct Container;
  using Data = std::variant<std::monostate, int64_t, double, std::shared_ptr<const MarkedText>,
                            std::shared_ptr<const Container>, Entries*, std::shared_ptr<const Callable>>;

  Value(Kind kind, Data data) : kind_(kind), data_(std::move(data)) {}
  [[nodiscard]] const Container* container() const;
  void expect(bool is_right_kind, std::string_view wanted) const;

  Kind kind_ = Kind::Undefined;
  Data data_;
};

const Value* find_entry(const Entries& entries, const Value& key);
void set_entry(Entries& entries, const Value& key, Value value);

struct Arguments {
  Items positional;
  std::vector<std::pair<std::string, Value>> named;

  /// The argument given at `position` or else by `name`; `fallback` if neither.
  [[nodiscard]] Value get(size_t position, std::string_view name, const Value& fallback = {}) const;
  [[nodiscard]] Value get(std::string_view name) const { return get(positional.size(), name); }
};

}  // namespace bellows::jinja
