#include "engine/disk/digest.h"

#include <xxhash.h>

#include <bit>
#include <new>

namespace bellows::disk {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

Digest canonical(XXH128_hash_t hash) {
  XXH128_canonical_t bytes;
  XXH128_canonicalFromHash(&bytes, hash);
  return std::bit_cast<Digest>(bytes);
}

}  // namespace

std::string to_hex(const Digest& digest) {
  std::string text;
  for (const uint8_t byte : digest) text += {kHexDigits[byte >> 4], kHexDigits[byte & 15]};
  return text;
}

std::optional<Digest> from_hex(std::string_view text) {
  Digest digest{};
  if (text.size() != 2 * digest.size() || text.find_first_not_of(kHexDigits) != std::string_view::npos) {
    return std::nullopt;
  }
  for (size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<uint8_t>(kHexDigits.find(text[2 * i]) << 4 | kHexDigits.find(text[2 * i + 1]));
  }
  return digest;
}

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_128bits_reset(state_.get());
}

void Hasher::add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

Digest Hasher::digest() const { return canonical(XXH3_128bits_digest(state_.get())); }

Digest digest_of(std::span<const std::byte> bytes) {
  return canonical(XXH3_128bits(bytes.data(), bytes.size()));
}

}  // namespace bellows::disk
