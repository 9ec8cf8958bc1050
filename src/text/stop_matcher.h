#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bellows {

/// Passes text on up to the first stop string, holding back whatever may begin one. The string that ends
/// first wins, and of two that end together the longer.
class StopMatcher {
 public:
  /// Ignores strings that are empty or not UTF-8.
  StopMatcher(std::span<const std::string> stops, bool keep_match);

  /// Returns what can be passed on; nothing once there is a match.
  [[nodiscard]] std::string feed(std::string_view text);
  [[nodiscard]] std::string flush();

  [[nodiscard]] const std::optional<std::string>& match() const { return match_; }

 private:
  /// Knuth-Morris-Pratt, so that a long stop string costs no more per byte than a short one.
  struct Pattern {
    explicit Pattern(std::string stop);
    [[nodiscard]] size_t advance(size_t length, char byte) const;

    std::string text;
    std::vector<size_t> borders;  // by length of prefix
    size_t matched = 0;
  };

  std::vector<Pattern> patterns_;  // the longest first
  bool keep_match_;
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace bellows
