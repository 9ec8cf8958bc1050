#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace bellows {

enum class LogLevel : uint8_t { Info, Warning, Error };

/// Writes one line to stderr.
void write_log(LogLevel level, fmt::string_view format, fmt::format_args args);

/// `text` with its control characters written as escapes, so that it cannot forge a line or drive a terminal.
std::string escape_controls(std::string_view text);

template <typename... Args>
void log_info(fmt::format_string<Args...> format, const Args&... args) {
  write_log(LogLevel::Info, format, fmt::make_format_args(args...));
}

template <typename... Args>
void log_warning(fmt::format_string<Args...> format, const Args&... args) {
  write_log(LogLevel::Warning, format, fmt::make_format_args(args...));
}

template <typename... Args>
void log_error(fmt::format_string<Args...> format, const Args&... args) {
  write_log(LogLevel::Error, format, fmt::make_format_args(args...));
}

}  // namespace bellows
