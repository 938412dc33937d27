// Turns floating-point weights into the panels of `IntTile`.
#pragma once

#include "elementwise.h"
#include "int_tile.h"

namespace tidar {
namespace {

// Returns the integers from `-limit` to `limit - 1` that are nearest to `values * inverse`.
TIDAR_INLINE Floats levels_of(Floats values, Floats inverse, float limit) {
  return rounded(smaller(larger(values * inverse, splat(-limit)), splat(limit - 1)));
}

TIDAR_INLINE Floats inverse_of(Floats scale) { return magnitude(scale) > 1e-30f ? 1.0f / scale : Floats{}; }

// Returns the scale with the least squared error among several, for a group of each lane's row.
//
// Each try sends the value of the largest size to a level near the lowest, and then fits the scale to its levels.
inline Floats best_scale(const Floats* group, float limit, int tries) {
  Floats extreme = group[0];
  for (int i = 1; i < kGroup; ++i) extreme = magnitude(group[i]) > magnitude(extreme) ? group[i] : extreme;
  Floats best = nearest_bf16(extreme / -limit), best_gain{};
  for (int index = 0; index < tries; ++index) {
    const Floats inverse = inverse_of(extreme / (-limit + 0.9f - 2.7f * index / tries));
    Floats product{}, square{};
    for (int i = 0; i < kGroup; ++i) {
      const Floats level = levels_of(group[i], inverse, limit);
      product = fused(level, group[i], product), square = fused(level, level, square);
    }
    const Floats scale = nearest_bf16(product * inverse_of(square)), gain = scale * (2.0f * product - scale * square);
    best = gain > best_gain ? scale : best, best_gain = larger(best_gain, gain);
  }
  return best;
}

template <class Tile>
void quantize_panel(const Weights& weights, int first_row, const float* divisors, char* to) {
  constexpr float kLimit = Tile::kNibbles ? 8 : 128;
  for (int column = 0; column < weights.columns; column += kGroup, to += Tile::kGroupBytes) {
    Floats scales[2];
    for (int half = 0; half < 2; ++half) {
      float rows[kLanes][kGroup] = {};
      for (int lane = 0, row = first_row + half * kLanes; lane < kLanes && row < weights.rows; ++lane, ++row) {
        const int count = lesser(kGroup, weights.columns - column);
        widen({weights.data, weights.format}, size_t(row) * stride_of(weights) + column, count, rows[lane]);
      }
      Floats group[kGroup];
      for (int i = 0; i < kGroup; ++i)
        for (int lane = 0; lane < kLanes; ++lane) group[i][lane] = rows[lane][i];
      for (int i = 0; divisors && i < lesser(kGroup, weights.columns - column); ++i)
        group[i] *= 1 / divisors[column + i];
      mix_vectors<kGroup>(group);
      scales[half] = best_scale(group, kLimit, Tile::kNibbles ? 8 : 2);
      const Floats inverse = inverse_of(scales[half]);
      for (int word = 0; word < Tile::kWords; ++word) {
        Words bits{};
        TIDAR_UNROLLED
        for (int i = 0; i < Tile::kWordColumns; ++i) {
          const Words level = as_integers(levels_of(group[word * Tile::kWordColumns + i], inverse, kLimit));
          bits |= ((level + Tile::kZero) & uint32_t(2 * kLimit - 1)) << Tile::shift_of(i);
        }
        store(to + (1 + 2 * word + half) * kVectorBytes, bits);
      }
    }
    store(to, bf16_pairs(scales[0], scales[1]));
  }
}

template <class Tile>
void quantize_task(const Weights& weights, int first_row, const float* scales, char* to) {
  for (int row = 0; row < kTaskRows; row += kPanelRows, to += Tile::panel_bytes(weights.columns))
    quantize_panel<Tile>(weights, first_row + row, scales, to);
}

void quantize(const Weights& weights, int first_row, const float* scales, Format format, char* to) {
  if (format == Format::int8) return quantize_task<IntTile<Format::int8>>(weights, first_row, scales, to);
  quantize_task<IntTile<Format::int4>>(weights, first_row, scales, to);
}

}  // namespace
}  // namespace tidar
