#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "text/added_token_finder.h"
#include "text/bpe.h"
#include "text/splitter.h"
#include "text/unicode.h"

namespace bellows {
namespace {

/// Applies `change` to each quoted and each unquoted stretch.
MarkedText change_stretches(const MarkedText& text, std::string (*change)(std::string_view)) {
  const std::string_view bytes = text.text();
  MarkedText result;
  size_t done = 0;
  for (const auto [begin, end] : text.quoted()) {
    result.append(change(bytes.substr(done, begin - done)));
    result.append(change(bytes.substr(begin, end - begin)), true);
    done = end;
  }
  result.append(change(bytes.substr(done)));
  return result;
}

/// Appends the tokens that `finder` finds, and leaves the text around them to `encode_rest`.
void cut_out(const AddedTokenFinder& finder, const MarkedText& text, std::span<const Token> markers,
             std::vector<Token>& tokens, const auto& encode_rest) {
  size_t done = 0;
  for (const auto& match : finder.find_all(text, markers)) {
    if (done < match.begin) encode_rest(text.slice(done, match.begin));
    tokens.push_back(match.token);
    done = match.end;
  }
  if (done < text.size()) encode_rest(text.slice(done, text.size()));
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const TokenizerData& data)
      : bpe(data),
        splitters(data.split_patterns.begin(), data.split_patterns.end()),
        nfc(data.nfc),
        leading_tokens(data.leading_tokens),
        size(static_cast<int>(data.vocabulary.size())) {
    for (AddedToken token : data.added_tokens) {
      require(token.id >= 0 && !token.text.empty() && is_valid_utf8(token.text),
              "the tokenizer's added token {} is empty or malformed; download it again", token.id);
      size = std::max(size, token.id + 1);
      added[token.id] = token;
      if (token.normalized && nfc) token.text = to_nfc(token.text);
      (token.normalized ? normalized_finder : raw_finder).add(token);
    }
    for (const Token token : leading_tokens) {
      require(token >= 0 && token < size, "the tokenizer starts prompts with token {}, which it lacks",
              token);
    }
  }

  void encode(const MarkedText& text, std::span<const Token> markers, Encoding& encoding) const {
    std::vector<Token>& tokens = encoding.tokens;
    const auto encode_plain = [&](const MarkedText& plain) { encode_words(plain.text(), encoding); };
    cut_out(raw_finder, text, markers, tokens, [&](const MarkedText& rest) {
      if (normalized_finder.empty()) {
        encode_plain(rest);
      } else {
        cut_out(normalized_finder, nfc ? change_stretches(rest, to_nfc) : rest, markers, tokens,
                encode_plain);
      }
    });
  }

  void encode_words(const std::string& text, Encoding& encoding) const {
    const std::string normalized = nfc ? to_nfc(text) : text;
    std::vector<std::string_view> pieces{normalized};
    for (const Splitter& splitter : splitters) pieces = splitter.split(pieces);
    bpe.encode(pieces, encoding);
  }

  Bpe bpe;
  std::vector<Splitter> splitters;
  bool nfc;
  std::vector<Token> leading_tokens;
  int size;
  std::unordered_map<Token, AddedToken> added;
  AddedTokenFinder raw_finder;
  AddedTokenFinder normalized_finder;
};

Tokenizer::Tokenizer(const TokenizerData& data) : parts_(std::make_unique<Parts>(data)) {}
Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  return encode(MarkedText(std::string(text)), {});
}

std::vector<Token> Tokenizer::encode(const MarkedText& text, std::span<const Token> markers) const {
  Encoding encoding(text.size());
  parts_->encode(change_stretches(text, repair_utf8), markers, encoding);
  return std::move(encoding.tokens);
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  std::string text;
  for (const Token token : tokens) text += bytes(token);
  return repair_utf8(text);
}

std::string_view Tokenizer::bytes(Token token) const {
  if (const auto added = parts_->added.find(token); added != parts_->added.end()) return added->second.text;
  const auto& vocabulary = parts_->bpe.vocabulary();
  return token >= 0 && token < std::ssize(vocabulary) ? vocabulary[token] : std::string_view();
}

bool Tokenizer::is_special(Token token) const {
  const auto added = parts_->added.find(token);
  return added != parts_->added.end() && added->second.special;
}

std::optional<Token> Tokenizer::find_added(std::string_view text) const {
  for (const auto& [id, token] : parts_->added) {
    if (token.text == text) return id;
  }
  return std::nullopt;
}

std::span<const Token> Tokenizer::leading_tokens() const { return parts_->leading_tokens; }

int Tokenizer::size() const { return parts_->size; }

}  // namespace bellows
