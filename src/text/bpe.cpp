#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <queue>

#include "base/error.h"
#include "text/unicode.h"

namespace bellows {
namespace {

constexpr Token kNoToken = -1;
constexpr size_t kTextBytesPerRecentPiece = 16;
constexpr size_t kMostRecentPieces = 16384;

/// The byte-level alphabet writes a printable Latin-1 byte as itself, and the other 68 as U+0100 onwards.
constexpr auto kByteOfLetter = [] {
  std::array<int16_t, 256 + 68> bytes{};
  bytes.fill(-1);
  size_t next_letter = 256;
  for (size_t byte = 0; byte < 256; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[is_printable ? byte : next_letter++] = static_cast<int16_t>(byte);
  }
  return bytes;
}();

/// An entry that is not written in the alphabet, as added tokens may be, stands for itself.
std::string bytes_of(const std::string& entry) {
  std::string bytes;
  for (std::string_view rest = entry; !rest.empty();) {
    const Utf8Char letter = first_char(rest);
    if (letter.code >= kByteOfLetter.size() || kByteOfLetter[letter.code] < 0) return entry;
    bytes += static_cast<char>(kByteOfLetter[letter.code]);
    rest.remove_prefix(letter.size);
  }
  return bytes;
}

uint64_t pair_key(Token left, Token right) {
  return (uint64_t{static_cast<uint32_t>(left)} << 32) | static_cast<uint32_t>(right);
}

}  // namespace

Encoding::Encoding(size_t text_bytes)
    : recent(std::bit_ceil(std::min(text_bytes / kTextBytesPerRecentPiece, kMostRecentPieces))) {}

/// One piece as a linked list of tokens, with a queue of the merges that neighbours allow.
class Bpe::Word {
 public:
  explicit Word(const Bpe& bpe) : bpe_(bpe) {}

  void encode(std::string_view piece, std::vector<Token>& tokens) {
    symbols_.clear();
    for (const char byte : piece) {
      const Token token = bpe_.byte_tokens_[static_cast<uint8_t>(byte)];
      if (token != kNoToken) symbols_.push_back({token, end() - 1, end() + 1});
    }
    for (int i = 0; i < end(); ++i) offer(i);
    while (!queue_.empty()) {
      const Candidate best = queue_.top();
      queue_.pop();
      apply(best);
    }
    for (int i = 0; i < end(); i = symbols_[i].next) tokens.push_back(symbols_[i].token);
  }

 private:
  struct Symbol {
    Token token;
    int previous;
    int next;
  };
  using Candidate = std::pair<int32_t, int>;  // the rank, and the left symbol

  [[nodiscard]] int end() const { return static_cast<int>(symbols_.size()); }

  [[nodiscard]] const Merge* merge_at(int left) const {
    if (left < 0 || symbols_[left].next == end()) return nullptr;
    return bpe_.find_merge(symbols_[left].token, symbols_[symbols_[left].next].token);
  }

  void offer(int left) {
    if (const Merge* merge = merge_at(left)) queue_.emplace(merge->rank, left);
  }

  void apply(Candidate candidate) {
    const auto [rank, left] = candidate;
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) return;  // an earlier merge took one of the pair
    Symbol& kept = symbols_[left];
    Symbol& absorbed = symbols_[kept.next];
    kept.token = merge->result;
    kept.next = absorbed.next;
    absorbed.token = kNoToken;
    if (kept.next != end()) symbols_[kept.next].previous = left;
    offer(kept.previous);
    offer(left);
  }

  const Bpe& bpe_;
  std::vector<Symbol> symbols_;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue_;
};

Bpe::Bpe(const TokenizerData& data) {
  std::unordered_map<std::string_view, Token> ids(data.vocabulary.size());
  vocabulary_.reserve(data.vocabulary.size());
  for (const std::string& entry : data.vocabulary) {
    const auto id = static_cast<Token>(vocabulary_.size());
    vocabulary_.push_back(bytes_of(entry));
    if (entry.empty()) continue;
    ids.emplace(entry, id);
    if (data.ignore_merges) whole_pieces_.emplace(vocabulary_.back(), id);
  }

  for (char32_t code = 0; code < kByteOfLetter.size(); ++code) {
    if (kByteOfLetter[code] < 0) continue;
    std::string letter;
    append_utf8(letter, code);
    const auto found = ids.find(letter);
    byte_tokens_[kByteOfLetter[code]] = found == ids.end() ? kNoToken : found->second;
  }

  int32_t rank = 0;
  const auto id_of = [&](std::string_view entry) {
    const auto found = ids.find(entry);
    require(found != ids.end(),
            "the tokenizer's merge {} needs {:?}, which its vocabulary lacks; download it again", rank,
            entry);
    return found->second;
  };
  merges_.reserve(data.merges.size());
  for (const auto& [left, right] : data.merges) {
    merges_[pair_key(id_of(left), id_of(right))] = {rank, id_of(left + right)};
    ++rank;
  }
}

void Bpe::encode(std::span<const std::string_view> pieces, Encoding& encoding) const {
  std::vector<Token>& tokens = encoding.tokens;
  Word word(*this);
  for (const std::string_view piece : pieces) {
    Encoding::Piece& recent =
        encoding.recent[std::hash<std::string_view>{}(piece) & (encoding.recent.size() - 1)];
    if (recent.bytes == piece) {
      for (size_t index = recent.first_token; index < recent.end_token; ++index)
        tokens.push_back(tokens[index]);
      continue;
    }
    recent.bytes = piece;
    recent.first_token = tokens.size();
    if (const auto whole = whole_pieces_.find(piece); whole != whole_pieces_.end()) {
      tokens.push_back(whole->second);
    } else {
      word.encode(piece, tokens);
    }
    recent.end_token = tokens.size();
  }
}

const Bpe::Merge* Bpe::find_merge(Token left, Token right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

}  // namespace bellows
