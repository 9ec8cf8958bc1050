#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s;  // NOLINT(readability-identifier-naming): the library's

namespace bellows::disk {

/// An XXH3-128 hash in its canonical form. It finds damage and mix-ups, not forgery.
using Digest = std::array<uint8_t, 16>;

std::string to_hex(const Digest& digest);
/// The inverse, for exactly what to_hex() can write.
std::optional<Digest> from_hex(std::string_view text);

class Hasher {
 public:
  Hasher();

  void add(std::span<const std::byte> bytes);
  [[nodiscard]] Digest digest() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

Digest digest_of(std::span<const std::byte> bytes);

}  // namespace bellows::disk
