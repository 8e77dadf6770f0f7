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

// The tasks that one thread starts on. They are consecutive, so that it reads memory sequentially.
struct alignas(64) TaskRange {
  std::atomic<std::uint64_t> tasks = 0;  // The next in the low half, and the end in the high half.

  void assign(std::uint64_t first, std::uint64_t end) { tasks = first | end << 32; }

  // Its owner takes from the front, and others steal from the back. Gives -1 if none is left.
  Index claim(bool is_owner) {
    for (std::uint64_t seen = tasks;;) {
      const std::uint64_t next = seen & 0xFFFFFFFF, end = seen >> 32;
      if (next == end) return -1;
      const std::uint64_t rest = is_owner ? seen + 1 : seen - (std::uint64_t{1} << 32);
      if (tasks.compare_exchange_weak(seen, rest)) return is_owner ? next : end - 1;
    }
  }
};

// A work-stealing pool with no barrier: a job ends when its tasks do, and a thread that has done
// its own steals from the others. So a worker that never got a core delays nobody.
class Pool {
 public:
  void resize(int threads) {
    const std::lock_guard lock(job_mutex_);
    stopping_ = true;
    posted_.notify();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    ranges_ = std::vector<TaskRange>(threads);
    size_ = threads;
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { work(i); });
  }

  int size() const { return size_; }

  void run(Index count, void (*task)(const void*, Index), const void* context) {
    const std::lock_guard lock(job_mutex_);
    task_ = task;
    context_ = context;
    unfinished_ = count;
    const Index threads = ranges_.size();
    for (Index i = 0; i < threads; ++i)
      ranges_[i].assign(ceil_div(count * i, threads), ceil_div(count * (i + 1), threads));
    ++jobs_;
    posted_.notify();
    drain(0);
    finished_.wait([this] { return unfinished_ == 0; });
  }

 private:
  void work(int thread) {
    while (!stopping_) {
      const Index seen = jobs_;
      drain(thread);
      posted_.wait([&] { return jobs_ != seen || stopping_; });
    }
  }

  // A job cannot end while one of its tasks is claimed. So task_ and context_ are read only after
  // the claim, when no other job can have replaced them.
  void drain(int thread) {
    Index done = 0;
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      TaskRange& range = ranges_[(thread + i) % ranges_.size()];
      const bool is_owner = i == 0;
      for (Index task = range.claim(is_owner); task >= 0; task = range.claim(is_owner)) {
        task_(context_, task);
        ++done;
      }
    }
    if (done == 0) return;
    const Index left = unfinished_ -= done;
    if (left == 0) finished_.notify();
  }

  std::mutex job_mutex_;
  std::vector<std::thread> workers_;
  std::vector<TaskRange> ranges_ = std::vector<TaskRange>(1);
  Signal posted_, finished_;
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> size_ = 1;
  std::atomic<Index> jobs_ = 0;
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

Index worthwhile_tasks() { return 8 * pool().size(); }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  if (count == 1) return task(context, 0);
  pool().run(count, task, context);
}

}  // namespace tectum
