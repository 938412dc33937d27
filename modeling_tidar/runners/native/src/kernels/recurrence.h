// The step of a recurrent head. Its columns do not depend on each other, so a strip is made of blocks of four vectors.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

void recur(const StripStep& step) {
  constexpr int kVectors = 4, kColumns = kVectors * kLanes;
  static_assert(kStripColumns % kColumns == 0);
  const Floats decay = splat(step.decay);
  const float *keys = step.key, *queries = step.value ? step.query : step.key;
  for (int first = 0, rows = step.rows; first < step.columns; first += kColumns) {
    const float* from = step.from + size_t(first) * rows;
    float* to = step.to + size_t(first) * rows;
    Floats updates[kVectors], known[kVectors] = {}, outputs[kVectors] = {};
    for (int row = 0; step.corrects && row < rows; ++row) {
      TIDAR_UNROLLED
      for (int i = 0; i < kVectors; ++i)
        known[i] = fused(load<Floats>(from + row * kColumns + i * kLanes), splat(keys[row]), known[i]);
    }
    TIDAR_UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      const int at = lesser(first + i * kLanes, step.columns), left = step.columns - at;
      updates[i] = step.value ? (load_some(step.value + at, left) - known[i] * decay) * step.strength
                              : load_some(step.update + at, left);
      if (step.value) store_some(step.update + at, updates[i], left);
    }
    for (int row = 0; row < rows; ++row, from += kColumns, to += kColumns) {
      const Floats key = splat(keys[row]), query = splat(queries[row]);
      TIDAR_UNROLLED
      for (int i = 0; i < kVectors; ++i) {
        const Floats state = fused(key, updates[i], load<Floats>(from + i * kLanes) * decay);
        store(to + i * kLanes, state);
        outputs[i] = fused(state, query, outputs[i]);
      }
    }
    TIDAR_UNROLLED
    for (int i = 0; i < kVectors; ++i)
      if (const int at = first + i * kLanes; step.value && at < step.columns)
        store_some(step.output + at, outputs[i], step.columns - at);
  }
}

}  // namespace
}  // namespace tidar
