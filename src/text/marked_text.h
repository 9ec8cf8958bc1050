#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bellows {

/// Text that knows which of its bytes are quoted from a request and which are the template's own. Only the
/// template's bytes can spell a control token.
class MarkedText {
 public:
  struct Range {
    size_t begin;
    size_t end;
  };

  MarkedText() = default;
  explicit MarkedText(std::string own) : text_(std::move(own)) {}
  static MarkedText quote(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] size_t size() const { return text_.size(); }
  /// In order, and none touches the next.
  [[nodiscard]] std::span<const Range> quoted() const { return quoted_; }
  [[nodiscard]] bool has_quoted(size_t begin, size_t end) const;
  [[nodiscard]] MarkedText slice(size_t begin, size_t end) const;

  void append(std::string_view text, bool is_quoted = false);
  void append(const MarkedText& other);

 private:
  [[nodiscard]] std::span<const Range> quoted_after(size_t offset) const;
  void mark(Range range);

  std::string text_;
  std::vector<Range> quoted_;
};

}  // namespace bellows
