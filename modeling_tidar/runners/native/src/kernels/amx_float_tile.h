// Products with bfloat16 weights on AMX. The weights are the left operand, which is read row by row, where it lies.
//
// An input is rounded to one bfloat16 term, or split into three whose sum is the very float32 number.
// Registers 0 to 3 hold the sums of 32 rows and 32 slots, 4 and 5 the weights of 32 columns, and 6 and 7 their inputs.
#pragma once

#include "amx.h"

namespace tidar {
namespace {

template <int terms>
struct AmxFloatTile {
  static constexpr int kGrain = kTileLines, kColumns = 32;

  // As packed, a slot has a line for each 32 columns and each term. As arranged, 16 slots have a tile for each.
  static int lines_of(int columns) { return parts_of(columns, kColumns) * terms; }
  static size_t group_bytes(int columns) { return size_t(lines_of(columns)) * kTileBytes; }
  static size_t input_bytes(int slots, int columns) { return parts_of(slots, kGrain) * group_bytes(columns); }

  static void pack(const float* values, int slot, const Inputs& inputs) {
    char* to = inputs.data + size_t(slot) * lines_of(inputs.columns) * 64;
    for (int column = 0; column < inputs.columns; column += kColumns, to += 64) {
      Floats a = load_some(values + column, inputs.columns - column);
      Floats b = load_some(values + column + kLanes, inputs.columns - column - kLanes);
      for (int term = 1; term < terms; ++term, to += 64) {
        const Floats upper_a = odd_of(Words(a)), upper_b = odd_of(Words(b));
        store(to, narrowed(upper_a, upper_b));
        a -= upper_a, b -= upper_b;
      }
      store(to, narrowed(a, b));
    }
  }

  // A line of a tile holds one pair of columns, for each of 16 slots.
  static void arrange(const Inputs& inputs, int group, char* to) {
    const size_t count = lines_of(inputs.columns), start = group * group_bytes(inputs.columns);
    const int slots = inputs.slots - group * kGrain;
    for (size_t tile = 0; tile < count; ++tile) {
      Floats lines[kGrain];
      TIDAR_UNROLLED
      for (int slot = 0; slot < kGrain; ++slot)
        lines[slot] = slot < slots ? load<Floats>(inputs.data + start + (slot * count + tile) * 64) : Floats{};
      transpose(lines);
      TIDAR_UNROLLED
      for (int line = 0; line < kTileLines; ++line) store(to + start + tile * kTileBytes + line * 64, lines[line]);
    }
  }

  // Adds one task of a product to the sums of the slots from `first` on.
  static Streams add(const Weights& weights, int first_row, const Inputs& inputs, int first, Streams ahead) {
    const int columns = stride_of(weights), rows = lesser(kTaskRows, weights.rows - first_row);
    const char* tile = inputs.data + first / kGrain * group_bytes(columns);
    const size_t second = inputs.slots - first > kGrain ? group_bytes(columns) : 0;
    alignas(64) char edge[kTaskRows][64];
    for (int column = 0; column < columns; column += kColumns) {
      size_t stride = 2 * size_t(columns);
      const char* from = weights.data + first_row * stride + 2 * column;
      if (rows < kTaskRows || columns - column < kColumns) {
        memset(edge, 0, sizeof edge);
        for (int row = 0; row < rows; ++row)
          memcpy(edge[row], from + row * stride, 2 * lesser(kColumns, columns - column));
        from = reinterpret_cast<const char*>(edge), stride = 64;
      }
      finish_stores(from);
      ahead.next();
      _tile_loadd(4, from, stride);
      _tile_loadd(5, from + 16 * stride, stride);
      TIDAR_UNROLLED
      for (int term = 0; term < terms; ++term, tile += kTileBytes) {
        _tile_stream_loadd(6, tile, 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 5, 6);
        if (!second) continue;
        _tile_stream_loadd(7, tile + second, 64);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
      finish_stores(from);
    }
    return ahead;
  }

  // Writes the sums of the slots from `first` on.
  static void write(int first_row, int rows, int first, int slots, const Outputs& outputs) {
    Floats sums[2][kTaskRows];
    _tile_stored(0, &sums[0][0], 64);
    _tile_stored(1, &sums[0][16], 64);
    if (slots > kGrain) {
      _tile_stored(2, &sums[1][0], 64);
      _tile_stored(3, &sums[1][16], 64);
    }
    finish_stores(sums);
    for (int slot = 0; slot < slots; slot += kGrain)
      for (int row = 0; row < rows; row += 16) {
        Floats* lines = sums[slot / kGrain] + row;
        transpose(lines);
        float* to = outputs.data + (first + slot) * outputs.stride + first_row + row;
        for (int i = 0; i < lesser(kGrain, slots - slot); ++i)
          store_some(to + i * outputs.stride, lines[i], rows - row, outputs.adds);
      }
  }

  // The `update` goes into the same sums. The slots that it lacks have inputs of 0 in it, which change no bit.
  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next, const Update& update = {}) {
    shape_tiles();
    Streams ahead(next, size_t(parts_of(inputs.slots, 32)) * parts_of(weights.columns, kColumns));
    Streams ahead_of_update(update.ahead, greater(1, parts_of(update.weights.columns, kColumns)));
    for (int first = 0; first < inputs.slots; first += 32) {
      const int slots = lesser(32, inputs.slots - first);
      claim(outputs, first, slots, first_row);
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      ahead = add(weights, first_row, inputs, first, ahead);
      if (first < update.inputs.slots) add(update.weights, first_row, update.inputs, first, ahead_of_update);
      write(first_row, lesser(kTaskRows, weights.rows - first_row), first, slots, outputs);
    }
  }
};

}  // namespace
}  // namespace tidar
