#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "text/marked_text.h"

namespace bellows::jinja {

class Value;
struct Program;

/// A template cannot be read, or has refused its input. What `raise_exception` says is passed on unchanged.
class TemplateError : public Error {
 public:
  using Error::Error;
};

using Variables = std::map<std::string, Value, std::less<>>;

/// A Jinja template, with the settings, filters and globals that transformers gives to chat templates. Safe
/// from any thread.
class Template {
 public:
  /// Throws TemplateError, naming the line.
  explicit Template(std::string_view source);

  /// Throws TemplateError, also when the template takes too much time, memory or stack.
  [[nodiscard]] MarkedText render(const Variables& variables) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace bellows::jinja
