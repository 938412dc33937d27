// Products with floating-point weights, which are read where they lie, row by row.
//
// Each piece of a vector belongs to one slot, and its four lanes sum over different columns. A piece of a row is
// repeated across the vector, so that it serves all of those slots. The four sums are added up after each chunk.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

// Returns the sum of the four lanes of `a`, of `b`, of `c` and of `d`, for each piece.
TIDAR_INLINE Floats sums_of_pieces(Floats a, Floats b, Floats c, Floats d) {
  const auto fold = [](Floats x, Floats y) {
    return shuffled(x, y, [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kLanes; }) +
           shuffled(x, y, [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kLanes + 1; });
  };
  return fold(fold(a, b), fold(c, d));
}

constexpr Words kUpperHalves = Words{} + 0xffff0000;

template <Format format>
struct FloatTile {
  static constexpr bool kDots = format == Format::bf16;
  static constexpr int kGrain = kLanes / 4;
  static constexpr int kWeightBytes = format == Format::f32 ? 4 : 2;
  // The vectors that 8 columns of the inputs take.
  static constexpr int kVectors = kDots ? 1 : 2;
  // The most groups of `kGrain` slots in one pass over the weights.
  static constexpr int kMostGroups = kRegisters == 32 ? 6 : 3;
  // The most columns in a chunk, whose inputs are to stay in the first cache. Dots get through a chunk twice as
  // fast, so adding up its sums weighs more, and on a Zen 4 the second cache keeps up with them.
  static constexpr int kChunk = kDots ? 2048 : 768;

  static size_t group_bytes(int columns) { return size_t(parts_of(columns, 8)) * kVectors * kVectorBytes; }
  static size_t input_bytes(int slots, int columns) { return parts_of(slots, kGrain) * group_bytes(columns); }

  static void pack(const float* values, int slot, const Inputs& inputs) {
    // The last slot also fills the rest of its group. Old bytes there could be subnormal numbers, which are slow.
    if (slot + 1 >= inputs.slots && (slot + 1) % kGrain) pack(values, slot + 1, inputs);
    char* to = inputs.data + slot / kGrain * group_bytes(inputs.columns) + slot % kGrain * sizeof(Piece);
    for (int column = 0; column < inputs.columns; column += 8, to += kVectors * kVectorBytes) {
      float last[8] = {};
      const float* from = values + column;
      if (column + 8 > inputs.columns) memcpy(last, from, (inputs.columns - column) * sizeof(float)), from = last;
      const Piece a = load<Piece>(from), b = load<Piece>(from + 4);
      const Piece even{a[0], a[2], b[0], b[2]}, odd{a[1], a[3], b[1], b[3]};
      if constexpr (kDots) {
        const auto wide = [](Piece piece) { return repeated(reinterpret_cast<const char*>(&piece)); };
        const Words pairs = bf16_pairs(wide(even), wide(odd));
        store(to, load<Piece>(&pairs));
      } else {
        store(to, format == Format::exact_bf16 ? even : a);
        store(to + kVectorBytes, format == Format::exact_bf16 ? odd : b);
      }
    }
  }

  // Returns the weights that go with one of the `kVectors` vectors of inputs, from 8 columns of a row.
  TIDAR_INLINE static Floats weights_at(const char* from, int vector, const Words* upper_halves) {
    if constexpr (format == Format::f32)
      return repeated(from + 16 * vector);
    else if constexpr (format == Format::f16)
      return repeated_f16(from + 8 * vector);
    else if constexpr (kDots)
      return repeated(from);
    else
      return vector ? Floats(Words(repeated(from)) & *upper_halves) : even_of(Words(repeated(from)));
  }

  TIDAR_INLINE static Floats accumulated(Floats sums, Floats weights, Floats inputs) {
#ifdef TIDAR_BF16
    if constexpr (kDots) return dot_bf16(sums, weights, inputs);
#endif
    return fused(weights, inputs, sums);
  }

  // One chunk of one pass of a task. The pointers are to its first row, column and slot.
  struct Pass {
    const char *weights, *inputs;
    size_t row_bytes, group_bytes;
    int rows, columns, slots;
    Outputs outputs;
  };

  template <int groups>
  [[gnu::noinline]] static Prefetcher run(const Pass& pass, Prefetcher ahead) {
    constexpr int kRows = groups == 1 ? 8 : 4;  // One group needs more rows to keep the multipliers busy.
    const Words* mask = &kUpperHalves;
    for (int first = 0; first < pass.rows; first += kRows) {
      const char* rows[kRows];
      TIDAR_UNROLLED
      for (int row = 0; row < kRows; ++row)
        rows[row] = pass.weights + lesser(first + row, pass.rows - 1) * pass.row_bytes;
      Floats sums[groups][kRows] = {};
      const char* from = pass.inputs;
      for (size_t at = 0, end = pass.columns * kWeightBytes; at < end; at += 8 * kWeightBytes) {
        TIDAR_UNROLLED
        for (int line = 0; line < kRows * kWeightBytes / 8; ++line) ahead.next();
        TIDAR_UNROLLED
        for (int vector = 0; vector < kVectors; ++vector, from += kVectorBytes) {
          Floats inputs[groups];
          TIDAR_UNROLLED
          for (int group = 0; group < groups; ++group)
            inputs[group] = in_register(load<Floats>(from + group * pass.group_bytes));
          TIDAR_UNROLLED
          for (int row = 0; row < kRows; ++row) {
            if constexpr (kRegisters == 16 && groups == 3) mask = afresh(mask);
            const Floats weights = weights_at(rows[row] + at, vector, mask);
            TIDAR_UNROLLED
            for (int group = 0; group < groups; ++group)
              sums[group][row] = in_register(accumulated(sums[group][row], weights, inputs[group]));
          }
          // Without this the compiler keeps the weights for the next vector, and runs out of registers.
          if constexpr (groups > 1) asm volatile("" : "+r"(at));
        }
      }
      Floats totals[kRows / 4][groups];
      TIDAR_UNROLLED
      for (int index = 0; index < groups * kRows / 4; ++index) {
        const Floats* four = sums[index % groups] + index / groups * 4;
        totals[index / groups][index % groups] = sums_of_pieces(four[0], four[1], four[2], four[3]);
      }
      for (int row = first; row < lesser(first + kRows, pass.rows); row += 4)
        for (int slot = 0; slot < pass.slots; ++slot) {
          const auto piece =
              load<Piece>(reinterpret_cast<const char*>(totals[(row - first) / 4]) + slot * sizeof(Piece));
          store_some(pass.outputs.data + slot * pass.outputs.stride + row, piece, pass.rows - row, pass.outputs.adds);
        }
    }
    return ahead;
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    const int columns = stride_of(weights);
    const size_t row_bytes = size_t(columns) * kWeightBytes, bytes = group_bytes(columns);
    const char* task = weights.data + first_row * row_bytes;
    const int groups = parts_of(inputs.slots, kGrain), passes = parts_of(groups, kMostGroups);
    const int chunk = 8 * parts_of(columns / 8, parts_of(columns, kChunk));
    Prefetcher ahead = Prefetcher::of(next, passes * kTaskRows * row_bytes / 64);
    for (int column = 0; column < columns; column += chunk)
      for (int index = 0, group = 0; index < passes; ++index) {
        const int count = parts_of(groups - group, passes - index), slot = group * kGrain;
        const Pass pass{
            .weights = task + column * kWeightBytes,
            .inputs = inputs.data + group * bytes + group_bytes(column),
            .row_bytes = row_bytes,
            .group_bytes = bytes,
            .rows = lesser(kTaskRows, weights.rows - first_row),
            .columns = lesser(chunk, columns - column),
            .slots = lesser(count * kGrain, inputs.slots - slot),
            .outputs = {outputs.data + slot * outputs.stride + first_row, outputs.stride, outputs.adds || column > 0},
        };
        with_constant<kMostGroups>(count, [&]<int size>() { ahead = run<size>(pass, ahead); });
        group += count;
      }
  }
};

}  // namespace
}  // namespace tidar
