#include "base/worker_pool.h"

#include <sched.h>

#include <utility>

namespace bellows {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

/// Returns once `value` differs from `old`.
template <typename T>
void await_change(const std::atomic<T>& value, T old) {
  constexpr int kSpins = 2000;  // tens of microseconds
  for (int spin = 0; spin < kSpins; ++spin) {
    if (value.load() != old) return;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  value.wait(old);
}

}  // namespace

WorkerPool::WorkerPool(int threads) {
  if (threads <= 0) threads = usable_cores();
  for (int worker = 1; worker < threads; ++worker) threads_.emplace_back([this, worker] { serve(worker); });
}

WorkerPool::~WorkerPool() {
  stopping_ = true;
  round_ += 2;
  round_.notify_all();
}

void WorkerPool::for_each(int64_t count, const Task& task) {
  const std::scoped_lock turn(turn_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  if (count > 1) {
    ++round_;
    round_.notify_all();
    take_tasks(0);
    // Closing the round means never waiting for a worker that the scheduler has not run yet.
    ++round_;
    for (int busy = busy_; busy != 0; busy = busy_) await_change(busy_, busy);
  } else {
    take_tasks(0);
  }
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
}

void WorkerPool::serve(int worker) {
  for (uint32_t round = round_; !stopping_; round = round_) {
    if (round % 2 == 1) {
      ++busy_;
      if (round_ == round) take_tasks(worker);
      --busy_;
      busy_.notify_one();
    }
    await_change(round_, round);
  }
}

void WorkerPool::take_tasks(int worker) {
  for (int64_t index = next_++; index < count_ && !failed_; index = next_++) {
    try {
      (*task_)(index, worker);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }
}

}  // namespace bellows
