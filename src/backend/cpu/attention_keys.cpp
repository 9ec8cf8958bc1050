// The two ops before attention itself: filling the caches, and choosing far blocks.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "backend/cpu/cache_rows.h"
#include "backend/cpu/ops.h"

namespace bellows::cpu {
namespace {

void norm_and_rotate(const Arithmetic& math, const AttentionOp& op, int row, int column, const float* gain,
                     float* out) {
  const std::span<const float> head(op.projected.row(row) + column, op.shape.head_dim);
  if (gain != nullptr) {
    math.rms_norm(head, gain, op.shape.norm_eps, out);
  } else {
    std::ranges::copy(head, out);
  }
  const int pairs = op.shape.rotary_dim / 2;
  const float* cosines = op.rotation.row(row);
  const float* sines = cosines + pairs;
  for (int j = 0; j < pairs; ++j) {
    const float first = out[j];
    const float second = out[j + pairs];
    out[j] = first * cosines[j] - second * sines[j];
    out[j + pairs] = second * cosines[j] + first * sines[j];
  }
}

void store_token(const Context& context, const StepView& step, const AttentionOp& op, int row) {
  const AttentionShape& shape = op.shape;
  const int dim = shape.head_dim;
  auto* query = op.queries.row<float>(row);
  for (int head = 0; head < shape.heads; ++head, query += dim) {
    norm_and_rotate(context.math, op, row, head * shape.query_stride(), op.weights.query_norm, query);
  }

  const RowFormat format = RowFormat::keys_and_values(context, op);
  std::byte* token = CacheRows(step, row, op.cache.tokens)[position_of(step, row)];
  std::vector<float> key(dim);
  for (int head = 0; head < shape.kv_heads; ++head) {
    const int column = head * dim;
    norm_and_rotate(context.math, op, row, shape.key_column() + column, op.weights.key_norm, key.data());
    format.write(token, 2 * head, key.data());
    format.write(token, 2 * head + 1, op.projected.row(row) + shape.value_column() + column);
  }
}

void store_index(const Context& context, const StepView& step, const AttentionOp& op, int row) {
  const AttentionShape& shape = op.shape;
  std::vector<float> normed(shape.index_dim);
  const auto norm_at = [&](int column) {
    context.math.rms_norm({op.projected.row(row) + column, normed.size()}, op.weights.index_norm,
                          shape.norm_eps, normed.data());
  };

  float* mean = op.index_queries.row(row);
  std::fill_n(mean, shape.index_dim, 0);
  for (int head = 0; head < shape.index_heads; ++head) {
    norm_at(shape.index_query_column() + head * shape.index_dim);
    for (int i = 0; i < shape.index_dim; ++i) mean[i] += normed[i] / static_cast<float>(shape.index_heads);
  }

  norm_at(shape.index_key_column());
  std::byte* token = CacheRows(step, row, op.cache.index_tokens)[position_of(step, row)];
  RowFormat::index_key(context, op).write(token, 0, normed.data());
}

void store_mean(const RowFormat& format, const CacheRows& tokens, const CacheRows& blocks, int block,
                int block_rows) {
  std::vector<float> mean(format.dim());
  std::vector<float> token(format.dim());
  for (int vector = 0; vector < format.vectors(); ++vector) {
    std::ranges::fill(mean, 0);
    for (int index = 0; index < block_rows; ++index) {
      format.read(tokens[block * block_rows + index], vector, token.data());
      for (int i = 0; i < format.dim(); ++i) mean[i] += token[i] / static_cast<float>(block_rows);
    }
    format.write(blocks[block], vector, mean.data());
  }
}

/// Stores the means of the row's block, if the row is its last.
void close_block(const Context& context, const StepView& step, const AttentionOp& op, int row) {
  const AttentionShape& shape = op.shape;
  const int position = position_of(step, row);
  if ((position + 1) % shape.block != 0) return;
  const auto rows_of = [&](const Stream& stream) { return CacheRows(step, row, stream); };
  const int block = position / shape.block;
  store_mean(RowFormat::keys_and_values(context, op), rows_of(op.cache.tokens), rows_of(op.cache.blocks),
             block, shape.block);
  store_mean(RowFormat::index_key(context, op), rows_of(op.cache.index_tokens),
             rows_of(op.cache.index_blocks), block, shape.block);
}

std::vector<float> score_blocks(const Context& context, const StepView& step, const AttentionOp& op, int row,
                                int blocks) {
  constexpr int kTile = 32;
  const int dim = op.shape.index_dim;
  const RowFormat format = RowFormat::index_key(context, op);
  const CacheRows index_blocks(step, row, op.cache.index_blocks);
  std::vector<float> scores(blocks);
  std::vector<float> keys(static_cast<size_t>(kTile) * dim);
  for (int first = 0; first < blocks; first += kTile) {
    const int count = std::min(kTile, blocks - first);
    for (int i = 0; i < count; ++i)
      format.read(index_blocks[first + i], 0, &keys[static_cast<size_t>(i) * dim]);
    context.math.dots({op.index_queries.row(row), 1, dim}, {keys.data(), count, dim}, &scores[first]);
  }
  // NaN has no place in an ordering.
  std::ranges::replace_if(
      scores, [](float score) { return std::isnan(score); }, -std::numeric_limits<float>::infinity());
  return scores;
}

}  // namespace

void store_keys(const Context& context, const StepView& step, const AttentionOp& op) {
  context.for_each_row(step, [&](int row) {
    store_token(context, step, op, row);
    if (op.shape.sparse()) store_index(context, step, op, row);
  });
  if (op.shape.sparse()) context.for_each_row(step, [&](int row) { close_block(context, step, op, row); });
}

void select_blocks(const Context& context, const StepView& step, const AttentionOp& op) {
  const int top_blocks = op.shape.top_blocks;
  context.for_each_row(step, [&](int row) {
    const int far_blocks = op.shape.far_blocks(position_of(step, row));
    std::vector<int32_t> blocks(far_blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (far_blocks > top_blocks) {
      const std::vector<float> scores = score_blocks(context, step, op, row, far_blocks);
      std::nth_element(blocks.begin(), blocks.begin() + top_blocks, blocks.end(), [&](int32_t a, int32_t b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
      });
      blocks.resize(top_blocks);
      std::ranges::sort(blocks);
    }
    std::ranges::copy(blocks, op.selected + static_cast<ptrdiff_t>(row) * top_blocks);
  });
}

}  // namespace bellows::cpu
