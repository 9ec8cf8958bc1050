#include "backend/cpu/panels.h"

#include <algorithm>
#include <vector>

namespace bellows::cpu {
namespace {

/// Writes one row's words. `pair_at(index)` gives a pair's two codes, each in its half of a word.
template <int kBits, typename PairAt>
void pack_row(const Panel& panel, int lane, PairAt pair_at) {
  Line* lines = panel.lines(0);
  for (int run = 0; run < panel.blocks * kBlockRuns; ++run, lines += kBits) {
    std::array<uint32_t, kBits> words{};
#pragma GCC unroll 16
    for (int pair = 0; pair < kRunPairs; ++pair) {
      const uint32_t codes = pair_at(static_cast<size_t>(run) * kRunPairs + pair);
      if (scattered(kBits, pair)) {
        for (int bit = 0; bit < kBits; ++bit) words[bit] |= (codes >> bit & 0x10001U) << 15;
      } else {
        const CodePlace place = code_place(kBits, pair);
        words[place.line] |= codes << place.shift;
      }
    }
    for (int line = 0; line < kBits; ++line) lines[line][lane] = words[line];
  }
}

template <int kBits>
void repack_codes(const StoredMatrix& matrix, int first_row, int rows, const Panel& panel) {
  std::vector<uint8_t> nibbles(matrix.cols() / 2);
  std::vector<Bf16> scales(matrix.cols() / panel.format.group);
  for (int lane = 0; lane < rows; ++lane) {
    matrix.read_codes(first_row + lane, nibbles, scales);
    pack_row<kBits>(panel, lane, [&](size_t pair) {
      const uint32_t byte = nibbles[pair];
      return ((byte | byte << 12) & 0xf000fU) - (8 - (1U << (kBits - 1))) * 0x10001U;
    });
    for (size_t group = 0; group < scales.size(); ++group) panel.group_scales()[group][lane] = scales[group];
  }
}

void repack_int8(const StoredMatrix& matrix, int first_row, int rows, const Panel& panel) {
  std::vector<int8_t> codes(static_cast<size_t>(panel.blocks) * kBlockColumns);
  for (int lane = 0; lane < rows; ++lane) {
    matrix.read_int8(first_row + lane, std::span(codes).first(matrix.cols()), {&panel.row_scales()[lane], 1});
    pack_row<8>(panel, lane, [&](size_t pair) {
      return static_cast<uint32_t>(codes[2 * pair] + 128) | static_cast<uint32_t>(codes[2 * pair + 1] + 128)
                                                                << 16;
    });
  }
}

void repack_bf16(const StoredMatrix& matrix, int first_row, int rows, const Panel& panel) {
  std::vector<Bf16> weights(static_cast<size_t>(panel.blocks) * kBlockColumns);
  for (int lane = 0; lane < rows; ++lane) {
    matrix.read_bf16(first_row + lane, std::span(weights).first(matrix.cols()));
    pack_row<16>(panel, lane, [&](size_t pair) {
      return uint32_t{weights[2 * pair].bits} | uint32_t{weights[2 * pair + 1].bits} << 16;
    });
  }
}

}  // namespace

void repack(const StoredMatrix& matrix, int first_row, const Panel& panel) {
  const int rows = std::min(kPanelRows, matrix.rows() - first_row);
  if (rows < kPanelRows) std::fill_n(panel.data, panel.bytes(), std::byte{0});
  switch (panel.format.bits) {
    case 2:
      return repack_codes<2>(matrix, first_row, rows, panel);
    case 3:
      return repack_codes<3>(matrix, first_row, rows, panel);
    case 4:
      return repack_codes<4>(matrix, first_row, rows, panel);
    case 8:
      return repack_int8(matrix, first_row, rows, panel);
    default:
      return repack_bf16(matrix, first_row, rows, panel);
  }
}

}  // namespace bellows::cpu
