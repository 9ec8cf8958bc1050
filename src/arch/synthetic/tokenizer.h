#pragma once

// A byte-level BPE tokenizer of any size: the 256 bytes, runs of up to four lower-case letters, and then
// Volundr's control tokens in their real order.

#include <string>

namespace bellows::synthetic {

inline constexpr int kControlTokens = 33;
inline constexpr int kMinOrdinaryTokens = 256;
inline constexpr int kMaxOrdinaryTokens = 400'000;

/// The text of tokenizer.json.
std::string tokenizer_json(int ordinary_tokens);

/// The text of tokenizer_config.json.
std::string tokenizer_config_json(int context);

}  // namespace bellows::synthetic
