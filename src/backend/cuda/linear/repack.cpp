#include "backend/cuda/linear/repack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cuda/linear/tile_codes.h"

namespace bellows::cuda {
namespace {

/// The bytes that the checkpoint's reader gives for two weights.
constexpr int stored_pair_bytes(int bits) { return bits <= 4 ? 1 : bits / 4; }

template <int kBits>
uint32_t read_pair(const uint8_t* stored) {
  if constexpr (kBits <= 4) {
    constexpr uint32_t kNarrowing = (8 - (1 << (kBits - 1))) * 0x00010001U;
    return ((stored[0] | uint32_t{stored[0]} << 12) & 0x000f000fU) - kNarrowing;
  } else if constexpr (kBits == 8) {
    return stored[0] | uint32_t{stored[1]} << 16;
  } else {
    uint32_t pair = 0;
    std::memcpy(&pair, stored, sizeof pair);
    return pair;
  }
}

/// Each pair holds a code in the low bits of each half: q + 2^(bits - 1) if packed, else the stored bits.
template <int kBits>
constexpr void encode_tile(const uint32_t (&pairs)[kTilePairs], uint32_t (&words)[kBits]) {
  for (uint32_t& word : words) word = 0;
#pragma GCC unroll 16
  for (int pair = 0; pair < kTilePairs; ++pair) {
    if (kBits == 3 && pair == kScatteredPair) {
      for (int word = 0; word < kBits; ++word) words[word] |= (pairs[pair] >> word & 0x00010001U) << 15;
    } else {
      const CodePlace place = code_place(kBits, pair);
      words[place.word] |= pairs[pair] << (place.shift + place.bit);
    }
  }
}

/// `slab` is the strip's first row at the slab's first column.
template <int kBits>
void repack_tile(const uint8_t* slab, size_t row_bytes, int tile, uint32_t* out) {
  for (int lane = 0; lane < 32; ++lane) {
    const uint8_t* corner =
        slab + pair_row(lane, tile, 0) * row_bytes + pair_column(lane, 0) / 2 * stored_pair_bytes(kBits);
    uint32_t pairs[kTilePairs];
#pragma GCC unroll 16
    for (int pair = 0; pair < kTilePairs; ++pair) {
      pairs[pair] = read_pair<kBits>(corner + pair_row(0, 0, pair) * row_bytes +
                                     pair_column(0, pair) / 2 * stored_pair_bytes(kBits));
    }
    uint32_t words[kBits];
    encode_tile(pairs, words);
#pragma GCC unroll 16
    for (int word = 0; word < kBits; ++word) out[word_place(kBits, lane, word)] = words[word];
  }
}

template <typename T>
std::span<T> view_as(std::span<uint8_t> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

size_t records_bytes(const Panel& panel, int input_width) {
  return static_cast<size_t>(panel.record_count(input_width)) * panel.record_bytes();
}

}  // namespace

size_t panel_bytes(const Panel& panel, int input_width) {
  return records_bytes(panel, input_width) +
         (panel.bits == 8 ? sizeof(float) * kStripRows * panel.strips() : 0);
}

template <int kBits>
void Repacker::repack_strip(const StoredMatrix& matrix, int first_row, const Panel& panel, int strip) {
  constexpr size_t kSlabBytes = size_t{kSlabColumns} / 2 * stored_pair_bytes(kBits);
  const int width = matrix.cols();
  const size_t rows = std::min(kStripRows, panel.rows - strip * kStripRows);
  const size_t row_bytes = static_cast<size_t>(width) / 2 * stored_pair_bytes(kBits);
  const size_t groups = kBits <= 4 ? width / matrix.format().group : 0;
  const std::span<std::byte> out = std::as_writable_bytes(std::span(panel_));

  // Rows past the last are zero. Columns past the last hold the next row's weights, which meet zero inputs.
  codes_.assign(kStripRows * row_bytes + kSlabBytes, kBits <= 4 ? 0x88 : 0);
  scales_.assign(kStripRows * groups + 1, Bf16{});
  const std::span<uint8_t> codes(codes_.data(), rows * row_bytes);
  if constexpr (kBits <= 4) {
    matrix.read_codes(first_row, codes, std::span(scales_).first(rows * groups));
  } else if constexpr (kBits == 8) {
    std::array<float, kStripRows> scales{};
    matrix.read_int8(first_row, view_as<int8_t>(codes), std::span(scales).first(rows));
    std::memcpy(&out[records_bytes(panel, width) + strip * sizeof scales], scales.data(), sizeof scales);
  } else {
    matrix.read_bf16(first_row, view_as<Bf16>(codes));
  }

  for (int index = 0; index < panel.record_count(width); ++index) {
    const size_t record = static_cast<size_t>(index) * panel.record_bytes();
    for (int set = 0; set < panel.scale_sets; ++set) {
      std::array<Bf16, kStripRows> scales{};
      for (int row = 0; row < kStripRows; ++row)
        scales[row] = scales_[row * groups + index * panel.scale_sets + set];
      std::memcpy(&out[record + panel.scale_offset(strip, set)], scales.data(), sizeof scales);
    }
    for (int slab = 0; slab < record_slabs(kBits); ++slab) {
      for (int tile = 0; tile < 2; ++tile) {
        repack_tile<kBits>(&codes_[(index * record_slabs(kBits) + slab) * kSlabBytes], row_bytes, tile,
                           &panel_[(record + panel.tile_offset(strip, slab, tile)) / sizeof(uint32_t)]);
      }
    }
  }
}

std::span<const std::byte> Repacker::repack(const StoredMatrix& matrix, int first_row, const Panel& panel) {
  panel_.resize(panel_bytes(panel, matrix.cols()) / sizeof(uint32_t));
  for (int strip = 0; strip < panel.strips(); ++strip) {
    with_bits(panel.bits,
              [&](auto bits) { repack_strip<bits>(matrix, first_row + strip * kStripRows, panel, strip); });
  }
  return std::as_bytes(std::span(panel_));
}

}  // namespace bellows::cuda
