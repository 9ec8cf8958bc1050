#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace bellows {

StopMatcher::Pattern::Pattern(std::string stop) : text(std::move(stop)), borders(text.size() + 1) {
  for (size_t i = 1; i < text.size(); ++i) borders[i + 1] = advance(borders[i], text[i]);
}

size_t StopMatcher::Pattern::advance(size_t length, char byte) const {
  while (length > 0 && text[length] != byte) length = borders[length];
  return text[length] == byte ? length + 1 : 0;
}

StopMatcher::StopMatcher(std::span<const std::string> stops, bool keep_match) : keep_match_(keep_match) {
  for (const std::string& stop : stops) {
    if (!stop.empty() && is_valid_utf8(stop)) patterns_.emplace_back(stop);
  }
  std::ranges::stable_sort(patterns_, std::greater<>(),
                           [](const Pattern& pattern) { return pattern.text.size(); });
}

std::string StopMatcher::feed(std::string_view text) {
  if (match_) return {};
  for (const char byte : text) {
    held_ += byte;
    for (Pattern& pattern : patterns_) {
      pattern.matched = pattern.advance(pattern.matched, byte);
      if (pattern.matched < pattern.text.size()) continue;
      match_ = pattern.text;
      if (!keep_match_) held_.resize(held_.size() - pattern.text.size());
      return flush();
    }
  }
  size_t in_doubt = 0;
  for (const Pattern& pattern : patterns_) in_doubt = std::max(in_doubt, pattern.matched);
  std::string released = held_.substr(0, held_.size() - in_doubt);
  held_.erase(0, released.size());
  return released;
}

std::string StopMatcher::flush() {
  for (Pattern& pattern : patterns_) pattern.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace bellows
