#pragma once

#include <cstdint>

#include "arch/shapes.h"
#include "backend/step.h"

namespace bellows {

/// See Attention in arch/model.h for the shapes. Pointers are to device memory, and null where it has none.
struct AttentionWeights {
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  const float* index_norm = nullptr;
};

/// Rows hold the backend's cache elements, and a page holds at least kMinPageRows of them. Full attention has
/// only `tokens`. A row that is not committed is overwritten before anything reads it again.
struct AttentionCache {
  static constexpr int kMinPageRows = 64;

  Stream tokens;        // by position: [kv_heads, {key, value}, head_dim]; pages before the window are gone
  Stream index_tokens;  // by position: [index_dim]; pages before the step's first block are gone
  Stream blocks;        // by block: the mean of its `tokens` rows
  Stream index_blocks;  // by block: the mean of its `index_tokens` rows
};

/// The arguments of the three attention ops, which run in this order.
///
/// Backend::store_keys
///   Norms and rotates each query and key. Writes `queries`, and the row's key and value to `tokens`. If
///   sparse, also writes the mean of the normed index queries to `index_queries` and the normed index key to
///   `index_tokens`, and for each block whose last row is in the step, the means of the cached rows.
///
/// Backend::select_blocks (if sparse)
///   Scores each of the row's far blocks by index_queries . index_blocks and writes the best top_blocks (all,
///   if there are fewer) to the start of `selected`, in rising order. A tie goes to the lower block.
///
/// Backend::attend
///   out = softmax(q . K / sqrt(head_dim)) V over the row's window and selected blocks together, a block
///   counting as one key; times sigmoid(gate) if gated.
struct AttentionOp {
  AttentionShape shape;
  AttentionWeights weights;
  AttentionCache cache;
  FloatRows projected;
  FloatRows rotation;  // [rows, rotary_dim]: the cosine of each pair's angle, then the sines
  Operand queries;     // [rows, heads * head_dim]
  FloatRows index_queries;
  int32_t* selected = nullptr;  // device [rows, top_blocks]
  Operand out;
};

}  // namespace bellows
