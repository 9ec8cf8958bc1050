#pragma once

#include <cstdint>
#include <memory>

#include "backend/backend.h"
#include "base/worker_pool.h"

namespace bellows {

enum class Precision : uint8_t {
  Fast,   // SIMD on the quantised weights, bf16 caches
  Exact,  // plain fp32 throughout: the judge of every other path
};

/// Its device memory is host memory, and each op is complete on return. `pool` must outlive it.
std::unique_ptr<Backend> make_cpu_backend(Precision precision, WorkerPool& pool);

}  // namespace bellows
