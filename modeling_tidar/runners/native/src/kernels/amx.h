// What the kernels on AMX share. They use its eight registers at the full size: 16 lines of 64 bytes.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

constexpr int kTileLines = 16, kTileBytes = 1024;

// The compiler does not know that the instructions which load tiles read memory.
TIDAR_INLINE void finish_stores(const void* to) { asm volatile("" : : "r"(to) : "memory"); }

// Setting the registers' shapes is slow, and looking at them is quick. `ThreadPool` puts back those that it found.
TIDAR_INLINE void shape_tiles() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  alignas(64) char found[64];
  _tile_storeconfig(found);
  finish_stores(found);
  finish_stores(&kShapes);
  if (memcmp(found, &kShapes, sizeof found)) _tile_loadconfig(&kShapes);
}

// A `Prefetcher` for longer steps. Intel's cores read faster from several places at once than from one.
struct Streams {
  static constexpr int kCount = 8;
  Prefetcher first;
  size_t distance;
  int requests;

  // Spreads `ahead` over `steps` calls of `next`.
  Streams(const Ahead& ahead, size_t steps) : distance(ahead.bytes / kCount) {
    requests = int(float(distance / 64) / float(steps) + 0.9f);
    first = Prefetcher::of({ahead.data, distance}, greater(1, requests) * steps);
  }

  TIDAR_INLINE void next() {
    for (int request = 0; request < requests; ++request, first.address += first.step) {
      TIDAR_UNROLLED
      for (int stream = 0; stream < kCount; ++stream) Prefetcher{first.address + stream * distance, 0}.next();
    }
  }
};

// Asks for the lines that a task will write. Another core has read them last, and takes long to give them up.
TIDAR_INLINE void claim(const Outputs& outputs, int slot, int slots, int first_row) {
  for (int end = slot + slots; slot < end; ++slot)
    for (int row = 0; row < kTaskRows; row += kLanes)
      __builtin_prefetch(
          reinterpret_cast<void*>(uintptr_t(outputs.data) + 4 * (slot * outputs.stride + first_row + row)), 1);
}

}  // namespace
}  // namespace tidar
