#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "backend/backend.h"
#include "base/units.h"

namespace bellows::bench {

/// The median time in microseconds of what `queue` puts on the backend's queue, after a run to warm up.
inline double median_us(Backend& backend, const std::function<void()>& queue, int trials = 7) {
  std::vector<double> times;
  for (int trial = 0; trial <= trials; ++trial) {
    const Stopwatch watch;
    queue();
    backend.synchronize();
    if (trial > 0) times.push_back(watch.seconds() * 1e6);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// The same for reply ops, recorded and replayed as in a real step.
inline double replayed_us(Backend& backend, const std::function<void()>& queue, int trials = 7) {
  const std::unique_ptr<Recording> recording = backend.record(queue);
  return median_us(backend, [&] { recording->replay(); }, trials);
}

}  // namespace bellows::bench
