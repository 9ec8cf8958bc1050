#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/context.h"
#include "backend/ops/attention.h"

namespace bellows::cpu {

/// How a row of an attention stream holds its vectors, which are fp32 to the ops.
class RowFormat {
 public:
  /// Of `tokens` and `blocks`: vector 2h is the key of head h, and 2h + 1 its value.
  static RowFormat keys_and_values(const Context& context, const AttentionOp& op);
  /// Of `index_tokens` and `index_blocks`: one vector.
  static RowFormat index_key(const Context& context, const AttentionOp& op);

  [[nodiscard]] int vectors() const { return vectors_; }
  [[nodiscard]] int dim() const { return dim_; }

  void read(const std::byte* row, int vector, float* out) const;
  void write(std::byte* row, int vector, const float* values) const;

 private:
  enum class Element : uint8_t { Fp32, Bf16, Int8 };

  RowFormat(const Context& context, CacheFormat format, int vectors, int dim);
  [[nodiscard]] size_t scale_offset(int vector) const;

  Element element_;
  int vectors_;
  int dim_;
};

inline const SequenceSpan& span_of(const StepView& step, int row) {
  return step.spans[step.row_sequence[row]];
}

inline int position_of(const StepView& step, int row) {
  const SequenceSpan& span = span_of(step, row);
  return span.position + row - span.first_row;
}

/// A stream of the sequence that one of the step's rows belongs to.
class CacheRows {
 public:
  CacheRows(const StepView& step, int step_row, const Stream& stream)
      : step_(step), span_(span_of(step, step_row)), stream_(stream) {}

  std::byte* operator[](int row) const { return step_.cache_row<std::byte>(span_, stream_, row); }

 private:
  const StepView& step_;
  SequenceSpan span_;
  Stream stream_;
};

}  // namespace bellows::cpu
