#include "text/splitter.h"

#include <pcre2.h>

#include <array>
#include <string>

#include "base/error.h"

namespace bellows {
namespace {

template <auto Free>
struct Deleter {
  void operator()(auto* pointer) const { Free(pointer); }
};

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// Tokenizers mean Unicode's White_Space by \s. PCRE2's \s also takes U+180E.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size();) {
    const std::string_view item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    i += item.size();
  }
  return result;
}

}  // namespace

struct Splitter::Compiled {
  std::unique_ptr<pcre2_code, Deleter<pcre2_code_free>> code;
  std::unique_ptr<pcre2_match_context, Deleter<pcre2_match_context_free>> limits;
};

Splitter::Splitter(std::string_view pattern) {
  const std::string source = with_unicode_spaces(pattern);
  auto compiled = std::make_shared<Compiled>();
  int error = 0;
  size_t offset = 0;
  compiled->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset,
                                     nullptr));
  if (!compiled->code) fail("the tokenizer's split pattern does not compile: {}", describe(error));
  // Where executable memory is forbidden this fails, and matching is interpreted.
  pcre2_jit_compile(compiled->code.get(), PCRE2_JIT_COMPLETE);

  // The usual patterns back out of a run of spaces one step at a time, so the default limit would cap its
  // length.
  constexpr uint32_t kMaxBacktracking = 1'000'000'000;
  compiled->limits.reset(pcre2_match_context_create(nullptr));
  pcre2_set_match_limit(compiled->limits.get(), kMaxBacktracking);
  compiled_ = std::move(compiled);
}

std::vector<std::string_view> Splitter::split(const std::vector<std::string_view>& pieces) const {
  const std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>> match(
      pcre2_match_data_create(1, nullptr));
  const size_t* bounds = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string_view> result;
  for (const std::string_view piece : pieces) {
    size_t done = 0;
    while (done < piece.size()) {
      const int status =
          pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(piece.data()), piece.size(), done,
                      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), compiled_->limits.get());
      if (status == PCRE2_ERROR_NOMATCH) break;
      if (status < 0) fail("the tokenizer's split pattern failed on this text: {}", describe(status));
      if (bounds[0] > done) result.push_back(piece.substr(done, bounds[0] - done));
      result.push_back(piece.substr(bounds[0], bounds[1] - bounds[0]));
      done = bounds[1];
    }
    if (done < piece.size()) result.push_back(piece.substr(done));
  }
  return result;
}

}  // namespace bellows
