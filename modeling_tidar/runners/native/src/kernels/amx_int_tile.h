// Products with 8-bit and 4-bit weights on AMX, from the panels and inputs of `IntTile`, and with its very results.
//
// Registers 0 to 3 hold the sums of 32 slots and 32 rows, 4 and 5 the weights of a group, and 6 and 7 their inputs.
// While AMX sums one group, the vector units scale the sums of the one before it.
#pragma once

#include "amx.h"
#include "int_tile.h"

namespace tidar {
namespace {

template <Format format>
struct AmxIntTile : IntTile<format> {
  using Vectors = IntTile<format>;
  using Input = typename Vectors::Input;
  // Fewer slots are faster on the vector units alone.
  static constexpr int kFewestSlots = 5;

  static size_t input_bytes(int slots, int columns) {
    return Vectors::input_bytes(parts_of(slots, kTileLines) * kTileLines, columns);
  }

  // Writes the words of a group with one weight in each byte.
  TIDAR_INLINE static void spread(const char* group, Words (*to)[2]) {
    TIDAR_UNROLLED
    for (int index = 0; index < 2 * Vectors::kWords; ++index) {
      const Words words = load<Words>(group + (1 + index) * kVectorBytes);
      for (int part = 0; part < 2; ++part) to[index / 2 * 2 + part][index % 2] = Vectors::part_of(words, part);
    }
  }

  // Computes one panel for up to 32 slots.
  static Streams run(const char* panel, int rows, const Inputs& all, int first, Outputs outputs, Streams ahead) {
    const int slots = lesser(2 * kTileLines, all.slots - first);
    const size_t groups = parts_of(all.columns, kGroup), stride = groups * sizeof(Input);
    const Input* inputs = reinterpret_cast<const Input*>(all.data) + first * groups;
    Words bytes[2][kTileLines][2], sums[2 * kTileLines][2];
    Floats totals[2 * kTileLines][2];
    memset(totals, 0, slots * sizeof totals[0]);
    if constexpr (Vectors::kNibbles) spread(panel, bytes[0]);
    for (size_t group = 0; group <= groups; ++group) {
      const char* stored = panel + group * Vectors::kGroupBytes;
      if (group < groups) {
        const char* weights =
            Vectors::kNibbles ? reinterpret_cast<const char*>(bytes[group % 2]) : stored + kVectorBytes;
        finish_stores(weights);
        _tile_loadd(4, weights, 128);
        _tile_loadd(5, weights + 64, 128);
        _tile_loadd(6, inputs + group, stride);
        _tile_zero(0);
        _tile_zero(1);
        _tile_dpbsud(0, 6, 4);
        _tile_dpbsud(1, 6, 5);
        if (slots > kTileLines) {
          _tile_loadd(7, inputs + kTileLines * groups + group, stride);
          _tile_zero(2);
          _tile_zero(3);
          _tile_dpbsud(2, 7, 4);
          _tile_dpbsud(3, 7, 5);
        }
        ahead.next();
        if (Vectors::kNibbles && group + 1 < groups) spread(stored + Vectors::kGroupBytes, bytes[1 - group % 2]);
      }
      if (group) {
        const Words scales = load<Words>(stored - Vectors::kGroupBytes);
        const Input* input = inputs + group - 1;
        for (int slot = 0; slot < slots; ++slot, input += groups) {
          const Words start = splat_word(input->start);
          const Floats scale = splat(input->scale);
          TIDAR_UNROLLED
          for (int half = 0; half < 2; ++half) {
            const Floats sum = __builtin_convertvector(Integers(sums[slot][half] + start), Floats);
            totals[slot][half] = fused(sum, (half ? odd_of(scales) : even_of(scales)) * scale, totals[slot][half]);
          }
        }
      }
      if (group < groups) {
        finish_stores(sums);
        _tile_stored(0, &sums[0][0], 128);
        _tile_stored(1, &sums[0][1], 128);
        if (slots > kTileLines) {
          _tile_stored(2, &sums[kTileLines][0], 128);
          _tile_stored(3, &sums[kTileLines][1], 128);
        }
        finish_stores(sums);
      }
    }
    for (int slot = 0; slot < slots; ++slot)
      for (int row = 0; row < rows; row += kLanes)
        store_some(outputs.data + slot * outputs.stride + row, totals[slot][row / kLanes], rows - row, outputs.adds);
    return ahead;
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    if (inputs.slots < kFewestSlots) return Vectors::multiply(weights, first_row, inputs, outputs, next);
    static_assert(kPanelRows == kTaskRows);
    shape_tiles();
    const char* panel = weights.data + first_row / kPanelRows * Vectors::panel_bytes(weights.columns);
    Streams ahead(next, size_t(parts_of(inputs.slots, 32)) * parts_of(weights.columns, kGroup));
    for (int first = 0; first < inputs.slots; first += 32) {
      claim(outputs, first, lesser(32, inputs.slots - first), first_row);
      const Outputs part{outputs.data + first * outputs.stride + first_row, outputs.stride, outputs.adds};
      ahead = run(panel, lesser(kPanelRows, weights.rows - first_row), inputs, first, part, ahead);
    }
  }
};

}  // namespace
}  // namespace tidar
