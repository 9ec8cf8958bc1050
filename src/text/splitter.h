#pragma once

#include <memory>
#include <string_view>
#include <vector>

namespace bellows {

/// Cuts text at both ends of each match of a regular expression. Safe from any thread.
class Splitter {
 public:
  /// Throws Error if the pattern does not compile.
  explicit Splitter(std::string_view pattern);

  /// The pieces must be valid UTF-8.
  [[nodiscard]] std::vector<std::string_view> split(const std::vector<std::string_view>& pieces) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace bellows
