// The threads of one call.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace tidar {

// The calling thread leads: it runs ordinary code, and hands out tasks with `each`. The others wait for those.
class ThreadPool {
 public:
  // Runs `lead` with up to `threads` threads, and returns when it has. With GNU OpenMP they are the very ones that
  // PyTorch uses: none is left spinning on a core that the other needs, and all of them sleep when there is no work.
  // Without it, or after a fork, they are those of `crew.h`.
  static void run(int threads, const std::function<void(ThreadPool&)>& lead);

  int size() const { return int(shares_.size()); }

  // Returns the first of `tasks` tasks that is meant for a thread.
  int first_task(int tasks, int thread) const { return int((int64_t(tasks) * thread + size() - 1) / size()); }

  // Calls `work(task, thread)` for each task from 0 to `tasks - 1`, and waits for all. `work` must not throw.
  // Each thread starts on a run of consecutive tasks, and then takes others' from the end.
  template <class Work>
  void each(int tasks, const Work& work) {
    hand_out(tasks, &work,
             [](const void* erased, int task, int thread) { (*static_cast<const Work*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* work, int task, int thread);
  struct alignas(128) Share {
    // The tasks that a thread has yet to start: the first in the upper half, and the end in the lower.
    std::atomic<uint64_t> range{0};
    double lost = 0;  // The seconds of the call in which it did not run.
  };
  static constexpr int kDismissed = -1;

  explicit ThreadPool(int threads) : shares_(threads) {}
  void hand_out(int tasks, const void* work, Call call);
  void serve(int thread);
  void take_tasks(int thread);

  std::vector<Share> shares_;
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int64_t> round_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace tidar
