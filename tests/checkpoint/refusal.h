#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "base/error.h"

namespace bellows::test {

/// Succeeds if `action` throws an Error of one line that contains `cause`.
inline testing::AssertionResult refuses(const std::function<void()>& action, std::string_view cause) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.find(cause) != std::string_view::npos && message.find('\n') == std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "expected \"" << cause << "\", but the error is: " << message;
  }
  return testing::AssertionFailure() << "expected \"" << cause << "\", but nothing was thrown";
}

}  // namespace bellows::test
