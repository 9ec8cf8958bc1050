#pragma once

#include <filesystem>
#include <string_view>

namespace bellows::hub {

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

/// Whether `text` is that many lower-case hexadecimal digits.
bool is_digest(std::string_view text, size_t digits);

/// The hub names a large file by its SHA-256, and any other by the SHA-1 that Git gives it as a blob.
bool has_checksum(const std::filesystem::path& file, std::string_view checksum);

}  // namespace bellows::hub
