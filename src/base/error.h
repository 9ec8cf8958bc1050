#pragma once

#include <fmt/base.h>

#include <stdexcept>

namespace bellows {

/// A failure that a user can act on. Its message is one line that names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, const Args&... args) {
  throw_error(format, fmt::make_format_args(args...));
}

/// Throws Error unless `condition` holds. The arguments are evaluated either way, so keep them cheap.
template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, const Args&... args) {
  if (!condition) throw_error(format, fmt::make_format_args(args...));
}

}  // namespace bellows
