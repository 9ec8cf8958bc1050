#include "text/added_token_finder.h"

#include <algorithm>

#include "text/unicode.h"

namespace bellows {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_char(last_char(before).code)) ||
         (!after.empty() && is_word_char(first_char(after).code));
}

size_t trailing_space(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_space(last_char(rest).code)) rest.remove_suffix(last_char(rest).size);
  return text.size() - rest.size();
}

size_t leading_space(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && is_space(first_char(rest).code)) rest.remove_prefix(first_char(rest).size);
  return text.size() - rest.size();
}

}  // namespace

void AddedTokenFinder::add(AddedToken token) {
  size_t node = 0;
  for (const char byte : token.text) {
    node = nodes_[node].children.try_emplace(byte, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node].token = std::move(token);
}

std::vector<AddedTokenFinder::Match> AddedTokenFinder::find_all(const MarkedText& text,
                                                                std::span<const Token> markers) const {
  const std::string_view bytes = text.text();
  std::vector<Match> matches;
  for (size_t at = 0; at < bytes.size();) {
    const AddedToken* token = longest_at(text, at, markers);
    if (token == nullptr) {
      ++at;
      continue;
    }
    Match match{token->id, at, at + token->text.size()};
    const std::string_view after = bytes.substr(match.end);
    if (!token->single_word || !touches_word(bytes.substr(0, at), after)) {
      const size_t taken = matches.empty() ? 0 : matches.back().end;
      if (token->lstrip) match.begin -= trailing_space(bytes.substr(taken, at - taken));
      if (token->rstrip) match.end += leading_space(after);
      matches.push_back(match);
    }
    at = match.end;
  }
  return matches;
}

const AddedToken* AddedTokenFinder::longest_at(const MarkedText& text, size_t begin,
                                               std::span<const Token> markers) const {
  const AddedToken* longest = nullptr;
  const Node* node = nodes_.data();
  for (size_t at = begin; at < text.size(); ++at) {
    const auto child = node->children.find(text.text()[at]);
    if (child == node->children.end()) break;
    node = &nodes_[child->second];
    if (!node->token) continue;
    const bool is_control = node->token->special || std::ranges::count(markers, node->token->id) > 0;
    if (!is_control || !text.has_quoted(begin, at + 1)) longest = &*node->token;
  }
  return longest;
}

}  // namespace bellows
