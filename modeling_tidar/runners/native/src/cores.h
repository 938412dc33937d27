// Decides how many threads a call gets.
//
// Threads that work in step all wait for one that has lost its core to another process. Then fewer are faster. The
// number of threads changes no result.
#pragma once

namespace tidar {

// Returns at most `wanted`: no more than this thread's affinity allows, and than have lately been free.
int threads_for(int wanted);

// Learns that in a call of `seconds`, some of its `threads` were kept from running for `lost` seconds in all.
void report_call(int threads, double seconds, double lost);

// Seconds on the clock, and seconds for which this thread has run.
double wall_seconds();
double thread_seconds();

}  // namespace tidar
