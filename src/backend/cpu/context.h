#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "backend/cpu/arithmetic.h"
#include "backend/step.h"
#include "base/error.h"
#include "base/worker_pool.h"

namespace bellows::cpu {

/// What ops compute with. Operands are fp32 at either precision.
struct Context {
  WorkerPool& pool;
  const Arithmetic& math;
  bool bf16_caches = false;
  std::span<std::byte> scratch;

  /// Runs task(0) to task(count - 1) over the pool.
  template <typename Task>
  void for_each(int count, const Task& task) const {
    pool.for_each(count, [&](int64_t index, int /*worker*/) { task(static_cast<int>(index)); });
  }

  /// Runs task(row) for each row that is not padding.
  template <typename Task>
  void for_each_row(const StepView& step, const Task& task) const {
    for_each(step.rows, [&](int row) {
      if (step.row_sequence[row] >= 0) task(row);
    });
  }

  [[nodiscard]] std::byte* take_scratch(size_t bytes) const {
    require(bytes <= scratch.size(), "a step needs {} bytes of scratch memory, but only {} were planned",
            bytes, scratch.size());
    return scratch.data();
  }
};

inline int most_rows(const StepLimits& limits) { return std::max(limits.prompt_rows, limits.reply_rows); }

}  // namespace bellows::cpu
