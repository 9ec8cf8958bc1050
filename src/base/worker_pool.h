#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace bellows {

/// Fork-join parallelism for loops. The calling thread is worker 0, and idle workers spin briefly before they
/// sleep, because a CPU decode step is hundreds of short loops.
class WorkerPool {
 public:
  /// `worker` is below size() and unique among running tasks: an index for per-thread scratch.
  using Task = std::function<void(int64_t index, int worker)>;

  /// 0 threads means one for each core that this process may use.
  explicit WorkerPool(int threads = 0);
  ~WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  [[nodiscard]] int size() const { return static_cast<int>(threads_.size()) + 1; }

  /// Runs task(0) to task(count - 1) and returns when all have ended. The first exception cancels the tasks
  /// not yet begun and is thrown here. Callers take turns; a task must not call its own pool.
  void for_each(int64_t count, const Task& task);

 private:
  void serve(int worker);
  void take_tasks(int worker);

  std::mutex turn_;
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> next_ = 0;
  std::atomic<uint32_t> round_ = 0;  // odd while a loop is open to workers
  std::atomic<int> busy_ = 0;        // workers inside the loop
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr error_;
  std::vector<std::jthread> threads_;
};

}  // namespace bellows
