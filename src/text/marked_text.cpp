#include "text/marked_text.h"

#include <algorithm>

namespace bellows {

MarkedText MarkedText::quote(std::string text) {
  MarkedText result(std::move(text));
  result.mark({0, result.size()});
  return result;
}

bool MarkedText::has_quoted(size_t begin, size_t end) const {
  const auto ranges = quoted_after(begin);
  return !ranges.empty() && ranges.front().begin < end;
}

MarkedText MarkedText::slice(size_t begin, size_t end) const {
  MarkedText result(text_.substr(begin, end - begin));
  for (const Range& range : quoted_after(begin)) {
    if (range.begin >= end) break;
    result.mark({std::max(range.begin, begin) - begin, std::min(range.end, end) - begin});
  }
  return result;
}

void MarkedText::append(std::string_view text, bool is_quoted) {
  if (is_quoted) mark({size(), size() + text.size()});
  text_ += text;
}

void MarkedText::append(const MarkedText& other) {
  for (const Range& range : other.quoted_) mark({size() + range.begin, size() + range.end});
  text_ += other.text_;
}

std::span<const MarkedText::Range> MarkedText::quoted_after(size_t offset) const {
  return {std::ranges::upper_bound(quoted_, offset, {}, &Range::end), quoted_.end()};
}

void MarkedText::mark(Range range) {
  if (range.begin == range.end) return;
  if (!quoted_.empty() && quoted_.back().end == range.begin) {
    quoted_.back().end = range.end;
  } else {
    quoted_.push_back(range);
  }
}

}  // namespace bellows
