// Products with a few columns, as the `up` of a LoRA has.
//
// A `FloatTile` would spend most of its time on adding up lanes. Here a task's weights are transposed first, so that
// each lane sums one row.
#pragma once

#include "elementwise.h"

namespace tidar {
namespace {

struct NarrowTile {
  static constexpr int kVectors = kTaskRows / kLanes;
  static constexpr int kSlots = 8 / kVectors;  // Eight sums keep the multipliers busy.
  static constexpr int kChunk = 64;            // The most columns that are transposed at once.
  using Columns = Floats[kChunk][kVectors];

  // Copies up to `kLanes` rows and columns to the square `to`, and fills it up with zeros.
  [[gnu::noinline]] static void copy_square(const Weights& weights, int row, int column, float* to) {
    memset(to, 0, kLanes * kVectorBytes);
    for (int line = 0; line < lesser(kLanes, weights.rows - row); ++line)
      widen({weights.data, weights.format}, size_t(row + line) * stride_of(weights) + column,
            lesser(kLanes, weights.columns - column), to + line * kLanes);
  }

  // Fills the first `count` of `columns`, from the column `first` on. Those after them may hold anything.
  static void transpose_chunk(const Weights& weights, int first_row, int first, int count, Columns& columns) {
    const size_t stride = stride_of(weights);
    for (int vector = 0; vector < kVectors; ++vector)
      for (int column = 0; column < count; column += kLanes) {
        const int row = first_row + vector * kLanes;
        const size_t start = row * stride + first + column, end = start + (kLanes - 1) * stride + kLanes;
        const bool is_in_place = weights.format == Format::f32 && end <= weights.rows * stride;
        float square[kLanes * kLanes];
        if (!is_in_place) copy_square(weights, row, first + column, square);
        const float* from = is_in_place ? reinterpret_cast<const float*>(weights.data) + start : square;
        Floats lines[kLanes];
        TIDAR_UNROLLED
        for (int line = 0; line < kLanes; ++line)
          lines[line] = load<Floats>(from + line * (is_in_place ? stride : kLanes));
        transpose(lines);
        TIDAR_UNROLLED
        for (int line = 0; line < kLanes; ++line) columns[column + line][vector] = lines[line];
      }
  }

  template <int slots>
  TIDAR_INLINE static void add_slots(const Columns& columns, int count, const float* inputs, size_t width, int rows,
                                     float* outputs, size_t stride) {
    Floats sums[slots][kVectors] = {};
    for (int column = 0; column < count; ++column) {
      TIDAR_UNROLLED
      for (int slot = 0; slot < slots; ++slot) {
        const Floats input = splat(inputs[slot * width + column]);
        TIDAR_UNROLLED
        for (int vector = 0; vector < kVectors; ++vector)
          sums[slot][vector] = fused(columns[column][vector], input, sums[slot][vector]);
      }
    }
    TIDAR_UNROLLED
    for (int slot = 0; slot < slots; ++slot) {
      TIDAR_UNROLLED
      for (int vector = 0; vector < kVectors; ++vector)
        if (vector * kLanes < rows)
          store_some(outputs + slot * stride + vector * kLanes, sums[slot][vector], rows - vector * kLanes, true);
    }
  }
};

void add_narrow(const Weights& weights, int first_row, const float* inputs, int slots, float* outputs, size_t stride) {
  using Tile = NarrowTile;
  const size_t width = weights.columns;
  const int rows = lesser(kTaskRows, weights.rows - first_row);
  Tile::Columns columns;
  for (int first = 0; first < weights.columns; first += Tile::kChunk) {
    const int count = lesser(Tile::kChunk, weights.columns - first);
    Tile::transpose_chunk(weights, first_row, first, count, columns);
    for (int slot = 0; slot < slots; slot += Tile::kSlots)
      with_constant<Tile::kSlots>(lesser(Tile::kSlots, slots - slot), [&]<int size>() {
        Tile::add_slots<size>(columns, count, inputs + slot * width + first, width, rows, outputs + slot * stride,
                              stride);
      });
  }
}

}  // namespace
}  // namespace tidar
