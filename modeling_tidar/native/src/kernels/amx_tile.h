// Products with bfloat16 weights on AMX. The weights are the left operand, which is read row by row, where it lies.
//
// Registers 0 to 3 hold the sums of 32 rows and 32 slots, 4 and 5 the weights of 32 columns, and 6 and 7 their inputs.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

struct AmxTile {
  static constexpr int kGrain = 16, kColumns = 32, kTileBytes = 1024;

  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };

  static size_t group_bytes(int columns) { return size_t(parts_of(columns, kColumns)) * kTileBytes; }
  static size_t input_bytes(int slots, int columns) { return parts_of(slots, kGrain) * group_bytes(columns); }

  // A line of a tile holds one pair of columns, for each of 16 slots.
  static void pack(const float* values, int slot, const Inputs& inputs) {
    char* to = inputs.data + slot / kGrain * group_bytes(inputs.columns) + slot % kGrain * 4;
    for (int column = 0; column < inputs.columns; column += kColumns) {
      const int left = inputs.columns - column;
      const Floats a = load_some(values + column, left);
      const Floats b = left > kLanes ? load_some(values + column + kLanes, left - kLanes) : Floats{};
      const Words pairs = bf16_pairs(shuffled(a, b, [](int lane) { return 2 * lane; }),
                                     shuffled(a, b, [](int lane) { return 2 * lane + 1; }));
      for (int pair = 0; pair < kLanes; ++pair, to += 64) store(to, uint32_t(pairs[pair]));
    }
  }

  // The compiler does not know that the instructions which load tiles read memory.
  TIDAR_INLINE static void finish_stores(const void* to) { asm volatile("" : : "r"(to) : "memory"); }

  // Computes one task for `groups` groups of slots, into sums[group][row][slot].
  template <int groups>
  static Prefetcher run(const char* task, int rows, int columns, const char* inputs, float* sums, Prefetcher ahead) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    alignas(64) char edge[kTaskRows][64];
    for (int column = 0; column < columns; column += kColumns, inputs += kTileBytes) {
      const char* from = task + 2 * column;
      size_t stride = 2 * size_t(columns);
      if (rows < kTaskRows || columns - column < kColumns) {
        memset(edge, 0, sizeof edge);
        for (int row = 0; row < rows; ++row)
          memcpy(edge[row], from + row * stride, 2 * lesser(kColumns, columns - column));
        from = reinterpret_cast<const char*>(edge), stride = 64;
      }
      finish_stores(from);
      for (int line = 0; line < kTaskRows; ++line) ahead.next();
      _tile_loadd(4, from, stride);
      _tile_loadd(5, from + 16 * stride, stride);
      _tile_loadd(6, inputs, 64);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 5, 6);
      if constexpr (groups == 2) {
        _tile_loadd(7, inputs + group_bytes(columns), 64);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
      finish_stores(from);
    }
    _tile_stored(0, sums, 64);
    _tile_stored(1, sums + 256, 64);
    if constexpr (groups == 2) {
      _tile_stored(2, sums + 512, 64);
      _tile_stored(3, sums + 768, 64);
    }
    finish_stores(sums);
    return ahead;
  }

  // Turns 16 vectors into their columns.
  TIDAR_INLINE static void transpose(Floats* lines) {
    for (int round = 0; round < 4; ++round) {
      Floats mixed[16];
      TIDAR_UNROLLED
      for (int i = 0; i < 8; ++i) {
        mixed[2 * i] = shuffled(lines[i], lines[i + 8], [](int lane) { return lane / 2 + lane % 2 * 16; });
        mixed[2 * i + 1] = shuffled(lines[i], lines[i + 8], [](int lane) { return lane / 2 + lane % 2 * 16 + 8; });
      }
      memcpy(lines, mixed, sizeof mixed);
    }
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    static constexpr Shapes kShapes{};
    _tile_loadconfig(&kShapes);  // PyTorch's operators run on the same threads, and set other shapes.
    const int columns = weights.columns, rows = lesser(kTaskRows, weights.rows - first_row);
    const char* task = weights.data + 2 * size_t(first_row) * columns;
    Prefetcher ahead =
        Prefetcher::of(next, size_t(parts_of(inputs.slots, 32)) * parts_of(columns, kColumns) * kTaskRows);
    for (int first = 0; first < inputs.slots; first += 32) {
      const int slots = lesser(32, inputs.slots - first);
      const char* from = inputs.data + first / kGrain * group_bytes(columns);
      Floats sums[2][kTaskRows];
      ahead = (slots > kGrain ? run<2> : run<1>)(task, rows, columns, from, reinterpret_cast<float*>(sums), ahead);
      for (int slot = 0; slot < slots; slot += kGrain)
        for (int row = 0; row < rows; row += 16) {
          Floats* lines = sums[slot / kGrain] + row;
          transpose(lines);
          float* to = outputs.data + (first + slot) * outputs.stride + first_row + row;
          for (int i = 0; i < lesser(kGrain, slots - slot); ++i)
            store_some(to + i * outputs.stride, lines[i], rows - row, outputs.adds);
        }
    }
    _tile_release();
  }
};

}  // namespace
}  // namespace tidar
