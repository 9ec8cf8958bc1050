#include "arch/synthetic/noise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/numeric.h"

namespace bellows::synthetic {
namespace {

constexpr size_t kWord = sizeof(uint64_t);
constexpr uint64_t kEachNibble = 0x1111111111111111;
constexpr uint64_t kEachHalf = 0x0001000100010001;

template <typename WordAt>
Fill fill_from(WordAt word_at) {
  return [word_at](size_t first_word, std::span<std::byte> out) {
    const WordAt local = word_at;  // which a store to `out` cannot alias, so that it stays in registers
    for (size_t i = 0; i < out.size() / kWord; ++i) {
      const uint64_t word = local(first_word + i);
      std::memcpy(&out[i * kWord], &word, kWord);
    }
  };
}

}  // namespace

Noise::Noise(std::string_view name) {
  for (const char c : name) seed_ = word(static_cast<unsigned char>(c));
}

Tensor::Reader as_reader(Fill fill) {
  return [fill = std::move(fill)](size_t offset, std::span<std::byte> out) {
    while (!out.empty()) {
      const size_t skipped = offset % kWord;
      size_t done = out.size() / kWord * kWord;
      if (skipped == 0 && done > 0) {
        fill(offset / kWord, out.first(done));
      } else {
        std::array<std::byte, kWord> word{};
        fill(offset / kWord, word);
        done = std::min(kWord - skipped, out.size());
        std::memcpy(out.data(), &word[skipped], done);
      }
      offset += done;
      out = out.subspan(done);
    }
  };
}

Fill zeros() {
  return [](size_t /*first_word*/, std::span<std::byte> out) { std::memset(out.data(), 0, out.size()); };
}

Fill random_values(Noise noise, float rms) {
  // Adding 128 to a bf16's bits doubles it, so nine random bits span 1 to 16 times the smallest magnitude.
  constexpr uint64_t kSignAndNineBits = kEachHalf * 0x81ff;
  constexpr float kRmsOverSmallest = 7.0F;
  const uint64_t smallest = kEachHalf * Bf16::from(rms / kRmsOverSmallest).bits;
  return fill_from([=](size_t index) { return (noise.word(index) & kSignAndNineBits) + smallest; });
}

Fill random_codes(Noise noise, int bits) {
  // The sum of two uniform halves of the range, centred on 8; less 1 a quarter of the time, to reach its
  // lowest value. No nibble carries into the next.
  const uint64_t half_range = (1U << (bits - 1)) - 1;
  const uint64_t mask = kEachNibble * half_range;
  const uint64_t centre = kEachNibble * (8 - half_range);
  return fill_from([=](size_t index) {
    const uint64_t a = noise.word(2 * index);
    const uint64_t b = noise.word(2 * index + 1);
    return (a & mask) + (b & mask) + centre - (((a & b) >> 3) & kEachNibble);
  });
}

Fill random_scales(Noise noise, int bits, float rms, bool doubled) {
  constexpr uint64_t kSignAndSixBits = kEachHalf * 0x803f;
  constexpr uint64_t kEvenHalves = 0x0000ffff0000ffff;
  constexpr float kRmsOverSmallest = 1.2F;
  const auto levels = static_cast<float>(1 << (bits - 1));
  const float code_rms = std::sqrt((levels * levels - 1) / 6 + 0.25F);
  const uint64_t smallest = kEachHalf * Bf16::from(rms / code_rms / kRmsOverSmallest).bits;
  return fill_from([=](size_t index) {
    const uint64_t scales = (noise.word(index) & kSignAndSixBits) + smallest;
    return doubled ? (scales & kEvenHalves) * 0x10001 : scales;
  });
}

Fill with_zero_prefix(Fill fill, size_t bytes) {
  return [fill = std::move(fill), bytes](size_t first_word, std::span<std::byte> out) {
    fill(first_word, out);
    const size_t offset = first_word * kWord;
    if (offset < bytes) std::memset(out.data(), 0, std::min(bytes - offset, out.size()));
  };
}

Fill with_leading_columns(Fill fill, size_t cols, size_t leading,
                          std::function<float(size_t row, size_t col)> value) {
  return [fill = std::move(fill), cols, leading, value = std::move(value)](size_t first_word,
                                                                           std::span<std::byte> out) {
    fill(first_word, out);
    const size_t first = first_word * kWord / sizeof(Bf16);
    const size_t end = first + out.size() / sizeof(Bf16);
    for (size_t row = first / cols; row * cols < end; ++row) {
      for (size_t i = std::max(first, row * cols); i < std::min(end, row * cols + leading); ++i) {
        const Bf16 rounded = Bf16::from(value(row, i - row * cols));
        std::memcpy(&out[(i - first) * sizeof rounded], &rounded, sizeof rounded);
      }
    }
  };
}

}  // namespace bellows::synthetic
