#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "text/call_reader.h"
#include "text/jinja/printing.h"
#include "text/tool_schema.h"
#include "text/unicode.h"

namespace bellows {
namespace {

constexpr std::string_view kFunctionOpen = "<function=";
constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";

/// Looks ahead in text that may not all have arrived, and notes whether more of it could change an answer. It
/// looks a bounded way, so little is ever held back.
class Lookahead {
 public:
  explicit Lookahead(std::string_view text) : rest_(text) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }
  [[nodiscard]] bool is_starved() const { return is_starved_; }

  bool accept(std::string_view literal) {
    if (!rest_.starts_with(literal)) {
      is_starved_ |= literal.starts_with(rest_);
      return false;
    }
    rest_.remove_prefix(literal.size());
    return true;
  }

  void skip_space() {
    constexpr size_t kMaxSpace = 32;
    rest_.remove_prefix(std::min(kMaxSpace, rest_.size() - trim_left(rest_).size()));
  }

  /// Accepts `opening`, a name and ">".
  std::optional<std::string_view> accept_named(std::string_view opening) {
    constexpr size_t kMaxName = 256;
    if (!accept(opening)) return std::nullopt;
    const size_t end = rest_.substr(0, kMaxName).find_first_of("<>\n");
    is_starved_ |= end == std::string_view::npos && rest_.size() < kMaxName;
    if (end == std::string_view::npos || rest_[end] != '>' || trim(rest_.substr(0, end)).empty())
      return std::nullopt;
    const std::string_view name = trim(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return name;
  }

 private:
  std::string_view rest_;
  bool is_starved_ = false;
};

class TagCallReader final : public CallReader {
 public:
  explicit TagCallReader(std::span<const Tool> tools) : tools_(tools) {}

  void feed(std::string_view text, std::vector<ChatEvent>& events) override {
    pending_ += text;
    std::string_view rest = pending_;
    while (!rest.empty() && step(rest, events)) {
    }
    pending_.erase(0, pending_.size() - rest.size());
  }

  void close(std::vector<ChatEvent>& events) override {
    is_final_ = true;
    feed("", events);
    if (state_ == State::ValueStart || state_ == State::Value) end_value(events);
    is_complete_ = state_ == State::AfterFunction;
    end_function(events);
  }

  [[nodiscard]] Verdict verdict() const override {
    return state_ == State::Opening    ? Verdict::Undecided
           : state_ == State::Rejected ? Verdict::NotACall
                                       : Verdict::Call;
  }

  [[nodiscard]] bool is_inside_value() const override {
    return state_ == State::Value && pending_.empty() && has_text_;
  }

  [[nodiscard]] bool is_complete() const override { return is_complete_; }

 private:
  enum class State : uint8_t { Opening, Rejected, BetweenParameters, ValueStart, Value, AfterFunction };

  /// Consumes some of `rest` or changes state. False if it has to wait.
  bool step(std::string_view& rest, std::vector<ChatEvent>& events) {
    switch (state_) {
      case State::Opening:
        return read_opening(rest, events);
      case State::Rejected:
        return false;
      case State::ValueStart:
        opened_inline_ = !rest.starts_with('\n');
        rest.remove_prefix(opened_inline_ ? 0 : 1);
        state_ = State::Value;
        return true;
      case State::Value:
        return read_value(rest, events);
      default:
        return read_tag(rest, events);
    }
  }

  bool read_opening(std::string_view& rest, std::vector<ChatEvent>& events) {
    Lookahead ahead(rest);
    ahead.skip_space();
    if (const auto name = ahead.accept_named(kFunctionOpen)) {
      start_function(*name, events);
      rest = ahead.rest();
    } else if (!ahead.is_starved()) {
      state_ = State::Rejected;
    }
    return verdict() == Verdict::Call;
  }

  /// Text between the tags means nothing.
  bool read_tag(std::string_view& rest, std::vector<ChatEvent>& events) {
    Lookahead parameter(rest);
    Lookahead function(rest);
    if (const auto key = parameter.accept_named(kParameterOpen); key && state_ == State::BetweenParameters) {
      start_value(*key);
      rest = parameter.rest();
      return true;
    }
    if (function.accept(kFunctionClose)) {
      end_function(events);
    } else if (const auto name = function.accept_named(kFunctionOpen)) {
      start_function(*name, events);
    } else if (parameter.is_starved() || function.is_starved()) {
      return false;
    }
    rest.remove_prefix(1);
    return true;
  }

  bool read_value(std::string_view& rest, std::vector<ChatEvent>& events) {
    if (rest.front() == '\n' || rest.front() == '<') {
      Lookahead ahead(rest);
      const bool ends = ends_value(ahead);
      if (ahead.is_starved() && !is_final_) return false;
      if (ends) {
        end_value(events);
        return true;
      }
    }
    const std::string_view text = rest.substr(0, rest.find_first_of("\n<", 1));
    add_to_value(text, events);
    rest.remove_prefix(text.size());
    return true;
  }

  /// Values are not escaped, so a tag counts only where the format puts one: on a line of its own, before
  /// what has to follow it. Running out of text there counts as the call's end.
  bool ends_value(Lookahead& ahead) const {
    const bool starts_line = ahead.accept("\n") || !has_text_;
    const auto ends_call = [&] {
      ahead.skip_space();
      return ahead.accept_named(kFunctionOpen) || ahead.is_starved();
    };
    if (ahead.accept(kParameterClose)) {
      ahead.skip_space();
      if (ahead.accept(kFunctionClose)) return ends_call();
      return (ahead.accept_named(kParameterOpen) && (starts_line || opened_inline_)) || ahead.is_starved();
    }
    // The model may have left out </parameter>.
    if (!starts_line) return false;
    if (ahead.accept(kFunctionClose)) return ends_call();
    const auto key = ahead.accept_named(kParameterOpen);
    return key ? is_awaited(*key) : ahead.is_starved();
  }

  [[nodiscard]] bool is_awaited(std::string_view key) const {
    return !seen_keys_.contains(key) && (schema_ == nullptr || allows_parameter(*schema_, key));
  }

  void start_function(std::string_view name, std::vector<ChatEvent>& events) {
    end_function(events);
    const auto tool = std::ranges::find(tools_, name, &Tool::name);
    schema_ = tool == tools_.end() ? nullptr : tool->parameters.get();
    seen_keys_.clear();
    separator_ = "";
    add_event(events, {ChatEvent::Kind::CallStart, std::string(name)});
    emit("{", events);
    state_ = State::BetweenParameters;
  }

  void end_function(std::vector<ChatEvent>& events) {
    if (state_ != State::BetweenParameters) return;
    emit("}", events);
    state_ = State::AfterFunction;
  }

  void start_value(std::string_view key) {
    key_ = key;
    seen_keys_.insert(key_);
    type_ = schema_ == nullptr ? ParameterType() : parameter_type(*schema_, key);
    value_.clear();
    has_text_ = false;
    is_streaming_ = false;
    state_ = State::ValueStart;
  }

  /// A string is passed on as it grows, once it is too long to be "null". Other types wait for their end.
  void add_to_value(std::string_view text, std::vector<ChatEvent>& events) {
    has_text_ = true;
    value_ += text;
    if (!is_streaming_ && type_.kind == ParameterType::Kind::String &&
        (!type_.is_nullable || value_.size() > 4)) {
      emit_member("\"", events);
      is_streaming_ = true;
    }
    if (is_streaming_) emit(jinja::escape_json(std::exchange(value_, {})), events);
  }

  void end_value(std::vector<ChatEvent>& events) {
    if (is_streaming_) {
      emit("\"", events);
    } else if (const auto json = argument_json(value_, type_)) {
      emit_member(*json, events);
    }
    state_ = State::BetweenParameters;
  }

  void emit_member(const std::string& value, std::vector<ChatEvent>& events) {
    emit(std::exchange(separator_, ", ") + ('"' + jinja::escape_json(key_)) + "\": " + value, events);
  }

  static void emit(std::string text, std::vector<ChatEvent>& events) {
    add_event(events, {ChatEvent::Kind::Arguments, std::move(text)});
  }

  std::span<const Tool> tools_;
  State state_ = State::Opening;
  std::string pending_;
  bool is_final_ = false;
  bool is_complete_ = false;

  // The current function.
  const Json* schema_ = nullptr;
  std::set<std::string, std::less<>> seen_keys_;
  const char* separator_ = "";

  // The current parameter.
  std::string key_;
  ParameterType type_;
  std::string value_;  // what has not been passed on
  bool has_text_ = false;
  bool is_streaming_ = false;
  bool opened_inline_ = false;  // no line break followed its tag
};

}  // namespace

std::unique_ptr<CallReader> make_tag_call_reader(std::span<const Tool> tools) {
  return std::make_unique<TagCallReader>(tools);
}

}  // namespace bellows
