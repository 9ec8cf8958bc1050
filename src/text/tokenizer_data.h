#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/numeric.h"

namespace bellows {

/// A token that is cut out of the text before anything else is done to it.
struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;      // hidden from replies unless asked for
  bool normalized = false;   // looked for after normalisation, not before
  bool lstrip = false;       // swallows the white space on its left
  bool rstrip = false;       // ... on its right
  bool single_word = false;  // not found inside a word
};

/// A byte-level BPE tokenizer as plain data, whichever file it came from.
struct TokenizerData {
  std::vector<std::string>
      vocabulary;  // by id, in the byte-level alphabet ("Ġthe"); empty where an id is unused
  std::vector<std::pair<std::string, std::string>> merges;  // by rank, in the same alphabet
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  std::vector<std::string>
      split_patterns;                 // each cuts the pieces of the one before at both ends of its matches
  bool ignore_merges = false;         // a piece that is in the vocabulary is taken whole
  std::vector<Token> leading_tokens;  // what a raw prompt starts with: the BOS token, if any
};

/// From the contents of tokenizer.json and tokenizer_config.json. Throws Error, naming the feature, for
/// anything but byte-level BPE.
TokenizerData read_tokenizer_data(const Json& tokenizer, const Json& config);

}  // namespace bellows
