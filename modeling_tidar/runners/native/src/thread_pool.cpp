#include "thread_pool.h"

#include <exception>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "checks.h"
#include "cores.h"
#include "crew.h"
#include "instructions.h"

namespace tidar {
namespace {

// Spins at first, since waits are microseconds long. Later it yields, in case the awaited thread needs this core.
template <class Condition>
void wait_until(Condition holds) {
  for (int spins = 0; !holds();) {
    if (spins == 2000) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// Calls `member(thread)` on this thread, as number 0, and on as many of the others as can be had.
void on_threads(int threads, const std::function<void(int)>& member) {
#ifdef _OPENMP
  if (threads > 1 && !is_forked()) {  // It would wait forever for its parent's threads.
#pragma omp parallel num_threads(threads)
    member(omp_get_thread_num());
    return;
  }
#endif
  on_crew(threads, member);
}

}  // namespace

void ThreadPool::run(int threads, const std::function<void(ThreadPool&)>& lead) {
  require(threads >= 1, "There must be a thread.");
  ThreadPool pool(threads_for(threads));
  std::exception_ptr error;
  const double start = wall_seconds();
  on_threads(pool.size(), [&](int thread) {
    const KeptTileShapes shapes;
    const double before = thread_seconds();
    if (thread) {
      pool.serve(thread);
    } else {
      try {
        lead(pool);
      } catch (...) {
        error = std::current_exception();
      }
      pool.round_.store(kDismissed, std::memory_order_release);
    }
    pool.shares_[thread].lost = (wall_seconds() - start) - (thread_seconds() - before);
  });
  double lost = 0;
  for (const Share& share : pool.shares_) lost += share.lost;
  if (pool.size() > 1) report_call(pool.size(), wall_seconds() - start, lost);
  if (error) std::rethrow_exception(error);
}

void ThreadPool::hand_out(int tasks, const void* work, Call call) {
  if (tasks <= 1 || size() == 1) {
    for (int task = 0; task < tasks; ++task) call(work, task, 0);
    return;
  }
  work_ = work, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto start_of = [&](int thread) { return uint64_t(first_task(tasks, thread)); };
  for (int thread = 0; thread < size(); ++thread)
    shares_[thread].range.store(start_of(thread) << 32 | start_of(thread + 1), std::memory_order_release);
  round_.store(round_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  take_tasks(0);
  wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
}

void ThreadPool::serve(int thread) {
  for (int64_t seen = 0;;) {
    wait_until([&] { return round_.load(std::memory_order_acquire) != seen; });
    if ((seen = round_.load(std::memory_order_acquire)) == kDismissed) return;
    take_tasks(thread);
  }
}

// A round cannot end while a task of it is taken. So after taking one, even a late thread reads the right `work_`.
void ThreadPool::take_tasks(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % size()].range;
    for (uint64_t left = range.load(std::memory_order_relaxed); left >> 32 < uint32_t(left);) {
      const uint64_t rest = offset ? left - 1 : left + (uint64_t(1) << 32);
      if (!range.compare_exchange_weak(left, rest, std::memory_order_acquire)) continue;
      call_(work_, int(offset ? uint32_t(rest) : left >> 32), thread);
      ++finished, left = rest;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

}  // namespace tidar
