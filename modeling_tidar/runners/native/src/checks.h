// Checks of what comes in from Python, and small arithmetic on sizes.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace tidar {

// No size may exceed this, so sums of a few of them fit into an `int`.
constexpr int kLargestSize = 1 << 26;

// Throws what Python sees as `ValueError`.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline int checked_size(size_t size) {
  require(size <= kLargestSize, "A size is too large.");
  return int(size);
}

constexpr int tasks_for(int count, int per_task) { return (count + per_task - 1) / per_task; }
constexpr int round_up(int count, int grain) { return tasks_for(count, grain) * grain; }

}  // namespace tidar
