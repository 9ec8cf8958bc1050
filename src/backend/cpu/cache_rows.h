#pragma once

#include <algorithm>
#include <span>

#include "backend/cpu/context.h"
#include "base/numeric.h"

namespace bellows::cpu {

/// One sequence's rows of an attention stream, seen as fp32 whatever they hold.
class CacheRows {
 public:
  CacheRows(const Context& context, const StepView& step, const SequenceSpan& span, const Stream& stream)
      : bf16_(context.bf16_caches), step_(step), span_(span), stream_(stream) {}

  void read(int row, int column, int count, float* out) const {
    if (bf16_) {
      const Bf16* cached = at<Bf16>(row, column);
      for (int i = 0; i < count; ++i) out[i] = cached[i].value();
    } else {
      std::copy_n(at<float>(row, column), count, out);
    }
  }

  void write(int row, int column, std::span<const float> values) const {
    if (bf16_) {
      std::ranges::transform(values, at<Bf16>(row, column), Bf16::from);
    } else {
      std::ranges::copy(values, at<float>(row, column));
    }
  }

 private:
  template <typename T>
  [[nodiscard]] T* at(int row, int column) const {
    return step_.cache_row<T>(span_, stream_, row) + column;
  }

  bool bf16_;
  const StepView& step_;
  SequenceSpan span_;
  Stream stream_;
};

inline const SequenceSpan& span_of(const StepView& step, int row) {
  return step.spans[step.row_sequence[row]];
}

inline int position_of(const StepView& step, int row) {
  const SequenceSpan& span = span_of(step, row);
  return span.position + row - span.first_row;
}

}  // namespace bellows::cpu
