#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace bellows {

/// Reads a JSON object that may break off or go wrong at any point. What it passes on, followed by closing(),
/// is always valid JSON, spaced as Python spaces it.
class JsonCompleter {
 public:
  /// Appends to `out` what can be passed on. Ignores whatever follows the object's end or a fault.
  void feed(char c, std::string& out);

  /// Keeps a string or a number that was cut short, and drops a key that has no value.
  [[nodiscard]] std::string closing() const;

  [[nodiscard]] bool is_complete() const { return state_ == State::Complete; }
  [[nodiscard]] bool in_string() const { return state_ == State::InString; }
  [[nodiscard]] size_t depth() const { return closers_.size(); }

 private:
  enum class State : uint8_t {
    Start,
    BeforeKey,
    InKey,
    BeforeColon,
    BeforeValue,
    InString,
    InScalar,
    AfterValue,
    Complete,
    Broken
  };

  void read_structure(char c, std::string& out);
  void start_value(char c, std::string& out);
  void read_string(char c, std::string& out);
  void read_escape(char c, std::string& out);
  void release(std::string_view text, std::string& out);

  State state_ = State::Start;
  std::string closers_;  // innermost last
  std::string held_;     // a comma and a key, until their value begins
  std::string partial_;  // a number, a literal or an escape, until it ends
};

/// The usable start of `text` as a JSON object; "{}" if there is none.
std::string complete_json_object(std::string_view text);

}  // namespace bellows
