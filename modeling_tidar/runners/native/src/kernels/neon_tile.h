// Products with quantized weights on Arm, from the panels and inputs of `IntTile` and `AffineTile`, and with their very
// results.
//
// Arm's dot product can repeat one word of a vector by itself, so one load brings a slot's inputs for 16 columns. The
// two halves of a panel take turns, since the registers cannot hold the sums of both beside all totals.
#pragma once

#include "affine_tile.h"
#include "int_tile.h"

namespace tidar {
namespace {

// Has `vector` computed here, and no later load moved up. Left alone, the compiler runs out of registers.
template <class Vector>
TIDAR_INLINE void settle(Vector vector) {
  asm volatile("" : : "w"(vector) : "memory");
}

// Adds to `sums` the products of four quads of weights, one row in each lane, with the 16 bytes at `inputs`.
TIDAR_INLINE void add_quads(Words& sums, const Words (&quads)[4], const void* inputs) {
  const int8x16_t x = load<int8x16_t>(inputs);
  int32x4_t result = int32x4_t(sums);
  result = vdotq_laneq_s32(result, int8x16_t(quads[0]), x, 0);
  result = vdotq_laneq_s32(result, int8x16_t(quads[1]), x, 1);
  result = vdotq_laneq_s32(result, int8x16_t(quads[2]), x, 2);
  result = vdotq_laneq_s32(result, int8x16_t(quads[3]), x, 3);
  sums = Words(result);
  settle(sums);
}

// Adds one `half` of the rows of a panel's `group` to `totals`. The slots' `inputs` lie `stride` apart.
template <Format format, int slots>
TIDAR_INLINE void add_half(IntTile<format> tile, Floats (&totals)[slots][2], int half, const char* group,
                           const typename IntTile<format>::Input* inputs, size_t stride) {
  const char* words = group + (1 + half) * kVectorBytes;
  Words sums[slots];
  TIDAR_UNROLLED
  for (int s = 0; s < slots; ++s) sums[s] = tile.kZero ? splat_word(inputs[s * stride].start) : Words{};
  TIDAR_UNROLLED
  for (int column = 0; column < kGroup; column += 16) {
    Words quads[4];
    TIDAR_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int word = (column + 4 * i) / tile.kWordColumns;
      uint8x16_t bytes = load<uint8x16_t>(words + 2 * word * kVectorBytes);
      if constexpr (tile.kNibbles) bytes = i % 2 ? vshrq_n_u8(bytes, 4) : bytes & 0x0f;
      quads[i] = Words(bytes);
    }
    TIDAR_UNROLLED
    for (int s = 0; s < slots; ++s) add_quads(sums[s], quads, inputs[s * stride].bytes + column);
  }
  const Floats scales = half ? odd_of(load<Words>(group)) : even_of(load<Words>(group));
  TIDAR_UNROLLED
  for (int s = 0; s < slots; ++s) {
    const Floats sum = __builtin_convertvector(Integers(sums[s]), Floats);
    totals[s][half] = fused(sum, scales * inputs[s * stride].scale, totals[s][half]);
    settle(totals[s][half]);
  }
}

template <Format format, int slots>
TIDAR_INLINE void add_half(AffineTile<format> tile, Floats (&totals)[slots][2], int half, const char* group,
                           const AffineInput* inputs, size_t stride) {
  constexpr int kRunColumns = kAffineGroup / tile.kRuns;
  const char* words = group + (tile.kShape.numbers + half) * kVectorBytes;
  Floats first_runs[slots];
  TIDAR_UNROLLED
  for (int run = 0; run < tile.kRuns; ++run) {
    Words sums[slots];
    TIDAR_UNROLLED
    for (int s = 0; s < slots; ++s) sums[s] = tile.kIsSplit ? splat_word(inputs[s * stride].starts[run]) : Words{};
    TIDAR_UNROLLED
    for (int step = 0; step < kRunColumns; step += 16) {
      const int column = run * kRunColumns + step;
      Words quads[4];
      TIDAR_UNROLLED
      for (int i = 0; i < 4; ++i) quads[i] = tile.bytes_of(words, column / 4 + i);
      TIDAR_UNROLLED
      for (int s = 0; s < slots; ++s) add_quads(sums[s], quads, inputs[s * stride].bytes + column);
    }
    const Floats scales = tile.number_of(group, run, half), offsets = tile.offsets_of(group, half, scales);
    TIDAR_UNROLLED
    for (int s = 0; s < slots; ++s) {
      const Floats sum = __builtin_convertvector(Integers(sums[s]), Floats);
      const AffineInput& input = inputs[s * stride];
      Floats& total = totals[s][half];
      if constexpr (!tile.kIsSplit)
        total = fused(offsets, splat(input.sum), fused(sum, scales * input.scale, total));
      else if (run == 0)
        first_runs[s] = sum * scales;
      else
        total = fused(fused(sum, scales, first_runs[s]), splat(input.scale), total);
      settle(run + 1 < tile.kRuns ? first_runs[s] : total);
    }
  }
}

template <class Tile>
struct NeonTile : Tile {
  static constexpr int kRequests = parts_of(Tile::kGroupBytes, 64);  // One for each line of the cache.

  // Computes one panel for `slots` slots.
  template <int slots>
  [[gnu::noinline]] static void run(const PanelPass& pass, typename Tile::Reader& reader) {
    Floats totals[slots][2];
    start_totals(pass, totals);
    auto ahead = reader;
    const size_t groups = pass.groups;
    const char* group = pass.panel;
    const auto* inputs = reinterpret_cast<const typename Tile::Input*>(pass.inputs);
    for (const auto* end = inputs + groups; inputs < end; ++inputs, group += Tile::kGroupBytes) {
      TIDAR_UNROLLED
      for (int half = 0; half < 2; ++half) {
        TIDAR_UNROLLED
        for (int request = half; request < kRequests; request += 2) ahead.next();
        add_half(Tile{}, totals, half, group, inputs, groups);
      }
    }
    reader = ahead;
    store_totals(pass, totals);
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    multiply_panels<NeonTile>(weights, first_row, inputs, outputs, next);
  }
};

}  // namespace
}  // namespace tidar
