// Threads that stay between calls, for a build without GNU OpenMP.
#pragma once

#include <functional>

namespace tidar {

// Calls `member(thread)` on this thread, as number 0, and on as many of the others as can be had. Each calling thread
// has a crew of its own, which sleeps soon after a call, and ends with that thread.
void on_crew(int threads, const std::function<void(int)>& member);

// Whether this process came of a fork, and so has none of its parent's threads.
bool is_forked();

}  // namespace tidar
