#include "base/worker_pool.h"

#include <gtest/gtest.h>

#include <latch>
#include <random>
#include <stdexcept>

namespace bellows {
namespace {

constexpr int kThreads = 4;

/// Whether a loop of this length runs each index once.
bool runs_each_index_once(WorkerPool& pool, size_t count) {
  std::vector<int> runs(count);
  pool.for_each(static_cast<int64_t>(count), [&](int64_t index, int) { ++runs.at(index); });
  return runs == std::vector<int>(count, 1);
}

TEST(WorkerPool, RunsEachIndexOnceInManyShortLoops) {
  std::mt19937 random(1);
  for (const int threads : {0, 1, kThreads}) {
    WorkerPool pool(threads);
    for (int loop = 0; loop < 3000; ++loop) ASSERT_TRUE(runs_each_index_once(pool, random() % 40));
  }
}

TEST(WorkerPool, WakesEveryWorkerAndGivesEachItsOwnIndex) {
  WorkerPool pool(kThreads);
  ASSERT_EQ(pool.size(), kThreads);
  for (int loop = 0; loop < 20; ++loop) {
    std::this_thread::sleep_for(std::chrono::milliseconds(loop % 2));  // long enough to fall asleep
    std::latch all_running(kThreads);
    std::vector<int> tasks(kThreads);
    pool.for_each(kThreads, [&](int64_t, int worker) {
      all_running.arrive_and_wait();
      ++tasks.at(worker);
    });
    ASSERT_EQ(tasks, std::vector<int>(kThreads, 1));
  }
}

TEST(WorkerPool, RethrowsOnceEveryTaskHasEndedAndStaysUsable) {
  WorkerPool pool(kThreads);
  for (int loop = 0; loop < 100; ++loop) {
    std::latch all_running(kThreads);
    std::atomic<int> ended = 0;
    const auto task = [&](int64_t index, int) {
      all_running.arrive_and_wait();
      if (index % 2 == 0) throw std::range_error("even");
      std::this_thread::yield();
      ++ended;
    };
    ASSERT_THROW(pool.for_each(kThreads, task), std::range_error);
    ASSERT_EQ(ended, kThreads / 2);
    ASSERT_TRUE(runs_each_index_once(pool, 10));
  }
}

TEST(WorkerPool, AnExceptionCancelsTheTasksNotYetBegun) {
  WorkerPool pool(kThreads);
  std::atomic<int> begun = 0;
  const auto task = [&](int64_t, int) {
    ++begun;
    throw std::range_error("always");
  };
  EXPECT_THROW(pool.for_each(1000, task), std::range_error);
  EXPECT_LE(begun, kThreads);
}

TEST(WorkerPool, CallersOnSeveralThreadsTakeTurns) {
  WorkerPool pool(kThreads);
  const auto call = [&] {
    for (int loop = 0; loop < 500; ++loop) ASSERT_TRUE(runs_each_index_once(pool, 17));
  };
  const std::jthread first(call);
  const std::jthread second(call);
  call();
}

TEST(WorkerPool, EndsWhileItsWorkersAreStillStarting) {
  for (size_t trial = 0; trial < 200; ++trial) {
    WorkerPool pool(kThreads);
    ASSERT_TRUE(runs_each_index_once(pool, trial % 3));
  }
}

}  // namespace
}  // namespace bellows
