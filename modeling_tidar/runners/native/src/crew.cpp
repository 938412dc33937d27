#include "crew.h"

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "cores.h"

namespace tidar {
namespace {

// A member stays awake this long after a call, which spans Python's work between two steps.
constexpr double kAwake = 0.001;

int forks = 0;
#ifndef _WIN32
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif

struct Member {
  std::mutex lock;
  std::condition_variable bell;
  std::atomic<const std::function<void(int)>*> work{nullptr};
  std::atomic<bool> is_dismissed{false};

  void ring() {
    const std::lock_guard guard(lock);
    bell.notify_one();
  }

  void serve(int number) {
    const auto is_called = [&] { return work.load() || is_dismissed.load(); };
    for (;;) {
      for (const double until = wall_seconds() + kAwake; !is_called() && wall_seconds() < until;)
        std::this_thread::yield();
      if (std::unique_lock guard(lock); bell.wait(guard, is_called), is_dismissed) return;
      (*work.load())(number);
      work = nullptr;
    }
  }
};

// Its threads are never joined: Windows would hold a lock meanwhile that they need in order to end.
struct Crew {
  std::vector<std::shared_ptr<Member>> members;
  int born = forks;

  ~Crew() {
    for (const auto& member : members)
      if (born == forks) member->is_dismissed = true, member->ring();
  }
};

}  // namespace

bool is_forked() { return forks; }

void on_crew(int threads, const std::function<void(int)>& work) {
  if (threads == 1) return work(0);
  thread_local Crew crew;
  auto& members = crew.members;
  if (crew.born != forks) members.clear(), crew.born = forks;
  members.reserve(threads);
  try {
    while (int(members.size()) + 1 < threads) {
      const auto member = std::make_shared<Member>();
      std::thread([member, number = int(members.size()) + 1] { member->serve(number); }).detach();
      members.push_back(member);
    }
  } catch (const std::system_error&) {  // The others take the tasks of a thread that did not start.
  }
  const size_t count = std::min(members.size(), size_t(threads - 1));
  for (size_t at = 0; at < count; ++at) members[at]->work = &work, members[at]->ring();
  work(0);
  for (size_t at = 0; at < count; ++at)
    while (members[at]->work) std::this_thread::yield();
}

}  // namespace tidar
