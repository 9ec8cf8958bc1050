#include "text/json_completer.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/jinja/printing.h"

namespace bellows {
namespace {

bool is_among(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
bool is_json_space(char c) { return is_among(c, " \t\r\n"); }

/// The length of the escape that starts so; a surrogate pair counts as one.
size_t escape_size(std::string_view start) {
  if (!start.starts_with("\\u")) return 2;
  return start.size() >= 4 && is_among(start[2], "dD") && is_among(start[3], "89abAB") ? 12 : 6;
}

}  // namespace

void JsonCompleter::feed(char c, std::string& out) {
  if (state_ == State::InKey || state_ == State::InString) return read_string(c, out);
  if (state_ == State::InScalar) {
    if (is_among(c, "0123456789+-.Eaeflnrstu")) return partial_.push_back(c);
    state_ = Json::accept(partial_) ? State::AfterValue : State::Broken;
    if (state_ == State::AfterValue) release(std::exchange(partial_, {}), out);
  }
  if (!is_json_space(c) && state_ != State::Complete && state_ != State::Broken) read_structure(c, out);
}

std::string JsonCompleter::closing() const {
  std::string text;
  if (state_ == State::InString) text = "\"";
  if (state_ == State::InScalar && Json::accept(partial_)) text = held_ + partial_;
  return text.append(closers_.rbegin(), closers_.rend());
}

void JsonCompleter::read_structure(char c, std::string& out) {
  if (!closers_.empty() && c == closers_.back()) {
    held_.clear();
    out += c;
    closers_.pop_back();
    state_ = closers_.empty() ? State::Complete : State::AfterValue;
  } else if (state_ == State::BeforeValue || (state_ == State::Start && c == '{')) {
    start_value(c, out);
  } else if (state_ == State::BeforeKey && c == '"') {
    held_ += c;
    state_ = State::InKey;
  } else if (state_ == State::BeforeColon && c == ':') {
    held_ += ": ";
    state_ = State::BeforeValue;
  } else if (state_ == State::AfterValue && c == ',') {
    held_ = ", ";
    state_ = closers_.back() == '}' ? State::BeforeKey : State::BeforeValue;
  } else {
    state_ = State::Broken;
  }
}

void JsonCompleter::start_value(char c, std::string& out) {
  if (c == '"') {
    release("\"", out);
    state_ = State::InString;
  } else if (is_among(c, "-0123456789tfn")) {
    partial_ = c;
    state_ = State::InScalar;
  } else if ((c == '{' || c == '[') && depth() < kMaxJsonDepth) {
    release({&c, 1}, out);
    closers_ += c == '{' ? '}' : ']';
    state_ = c == '{' ? State::BeforeKey : State::BeforeValue;
  } else {
    state_ = State::Broken;
  }
}

void JsonCompleter::read_string(char c, std::string& out) {
  std::string& text = state_ == State::InKey ? held_ : out;
  if (!partial_.empty() || c == '\\') {
    read_escape(c, text);
  } else if (c == '"') {
    text += c;
    state_ = state_ == State::InKey ? State::BeforeColon : State::AfterValue;
  } else {
    text += jinja::escape_json({&c, 1});
  }
}

void JsonCompleter::read_escape(char c, std::string& out) {
  partial_ += c;
  if (partial_.size() < escape_size(partial_)) return;
  // An escape that JSON does not know, such as a regular expression's \d, is kept as text.
  out += Json::accept('"' + partial_ + '"') ? partial_ : jinja::escape_json(partial_);
  partial_.clear();
}

void JsonCompleter::release(std::string_view text, std::string& out) {
  out += std::exchange(held_, {});
  out += text;
}

std::string complete_json_object(std::string_view text) {
  JsonCompleter completer;
  std::string result;
  for (const char c : text) completer.feed(c, result);
  return result.empty() ? "{}" : result + completer.closing();
}

}  // namespace bellows
