#include "cores.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace tidar {
namespace {

// Calls are judged once they add up to this long, which spans several of the scheduler's time slices.
constexpr double kSample = 0.03;
// How long to hold back before trying all threads again. Each try that fails doubles it.
constexpr double kShortestHold = 0.05, kLongestHold = 2;

// Each calling thread keeps its own record, so there is no lock for `fork` to copy.
struct Record {
  double seconds = 0, lost = 0;
  int limit = 0;
  double hold = kShortestHold, until = 0;
};
thread_local Record record;

int usable_cpus() {
#ifdef _OPENMP
  if (omp_get_proc_bind() != omp_proc_bind_false) return omp_get_num_procs();  // This thread is bound to one of them.
#endif
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double thread_seconds() {
#ifdef _WIN32
  return wall_seconds();  // Windows counts a thread's time in ticks of 16 ms, so no time is ever seen to be lost.
#else
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
#endif
}

int threads_for(int wanted) {
  if (wanted == 1) return 1;
  return std::min({wanted, usable_cpus(), wall_seconds() < record.until ? record.limit : wanted});
}

void report_call(int threads, double seconds, double lost) {
  record.lost += lost;
  if ((record.seconds += seconds) < kSample) return;
  const double now = wall_seconds(), missing = record.lost / record.seconds;
  // Waking a thread takes time too, so a little is always lost.
  if (missing > 0.3 + 0.05 * threads) {
    record.limit = std::max(1, threads - std::max(1, int(std::lround(missing))));
    record.until = now + record.hold;
    record.hold = std::min(2 * record.hold, kLongestHold);
  } else if (now > record.until) {
    record.hold = std::max(record.hold / 2, kShortestHold);
  }
  record.seconds = record.lost = 0;
}

}  // namespace tidar
