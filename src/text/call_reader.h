#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "text/chat_event.h"

namespace bellows {

/// Reads what follows a call's opening token, and makes CallStart and Arguments events of it.
class CallReader {
 public:
  enum class Verdict : uint8_t { Undecided, Call, NotACall };

  virtual ~CallReader() = default;

  /// Takes whole characters. Makes no event until the verdict is Call.
  virtual void feed(std::string_view text, std::vector<ChatEvent>& events) = 0;
  /// There is no more text. Leaves the arguments valid JSON.
  virtual void close(std::vector<ChatEvent>& events) = 0;

  [[nodiscard]] virtual Verdict verdict() const = 0;
  /// Whether a control token here would be part of a value, not of the format.
  [[nodiscard]] virtual bool is_inside_value() const = 0;
  /// After close(): whether the text itself had ended the call.
  [[nodiscard]] virtual bool is_complete() const = 0;
};

/// For CallSyntax::Tags. `tools` must outlive the reader.
std::unique_ptr<CallReader> make_tag_call_reader(std::span<const Tool> tools);

/// For CallSyntax::JsonObject.
std::unique_ptr<CallReader> make_json_call_reader();

}  // namespace bellows
