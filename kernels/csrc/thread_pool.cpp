#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace tectum {
namespace {

// Long enough to bridge the Python between two kernels, short enough that an idle pool sleeps.
constexpr auto kPollTime = std::chrono::microseconds(200);

// Lets threads wait for a condition on atomics. They poll before they sleep, and yield as they
// poll, because another service may be waiting for the same cores.
class Signal {
 public:
  template <class Condition>
  void wait(const Condition& holds) {
    const auto sleep_at = std::chrono::steady_clock::now() + kPollTime;
    while (!holds()) {
      if (std::chrono::steady_clock::now() < sleep_at) {
        std::this_thread::yield();
        continue;
      }
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, holds);
      --sleepers_;
      return;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

// There is no barrier: a job ends when its tasks do, so a worker that never got a core delays
// nobody.
class Pool {
 public:
  void resize(int threads) {
    const std::lock_guard lock(job_mutex_);
    stopping_ = true;
    posted_.notify();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { work(); });
  }

  void run(Index count, void (*task)(const void*, Index), const void* context) {
    const std::lock_guard lock(job_mutex_);
    task_ = task;
    context_ = context;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    posted_.notify();
    drain();
    finished_.wait([this] { return unfinished_ == 0; });
  }

 private:
  void work() {
    while (!stopping_) {
      drain();
      posted_.wait([this] { return unclaimed_ > 0 || stopping_; });
    }
  }

  // A claimed task keeps its job open, so the job's fields are read only after the claim.
  void drain() {
    for (Index left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(context_, count_ - left);
      if (--unfinished_ == 0) finished_.notify();
      left = unclaimed_;
    }
  }

  std::mutex job_mutex_;
  std::vector<std::thread> workers_;
  Signal posted_, finished_;
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  Index count_ = 0;
  std::atomic<Index> unclaimed_ = 0;
  std::atomic<Index> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
};

// Never destroyed: a daemon thread of the interpreter may be inside a kernel at exit.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

}  // namespace

void set_thread_count(int count) { pool().resize(count); }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  if (count == 1) return task(context, 0);
  pool().run(count, task, context);
}

}  // namespace tectum
