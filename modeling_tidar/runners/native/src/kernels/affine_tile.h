// Products with the values of GGUF files. This is `IntTile` with smaller groups, an offset, and no Hadamard turn.
//
// For each group a panel holds two vectors of float16 numbers, one number for each row in each, and then its words.
// `Format` says what those numbers mean. All three formats take the same inputs, so one projection may mix them.
#pragma once

#include "int_tile.h"

namespace tidar {
namespace {

// One group of one slot's inputs. They lie slot by slot.
struct AffineInput {
  int8_t bytes[kAffineGroup];
  uint32_t sums[2];  // Of each half of the bytes.
  float scale, sum;  // The sum of all is scaled.
};

template <Format format>
struct AffineTile {
  static constexpr bool kNibbles = format == Format::affine4, kIsSplit = format == Format::split6;
  using Bytes = IntTile<kNibbles ? Format::int4 : Format::int8>;
  using Reader = typename Bytes::Reader;
  static constexpr int kGrain = 1, kWords = kAffineGroup / Bytes::kWordColumns;
  static constexpr int kGroupBytes = (2 + 2 * kWords) * kVectorBytes;
  static constexpr int kMostSlots = kRegisters == 32 ? 6 : 4;
  // A group is summed in this many runs, each with a scale of its own.
  static constexpr int kRuns = kIsSplit ? 2 : 1;
  // What a stored level lacks of the number that the scale multiplies.
  static constexpr uint32_t kLack = kIsSplit ? -32 : kNibbles ? 0 : 128 - Bytes::kZero;

  static size_t panel_bytes(int columns) { return size_t(parts_of(columns, kAffineGroup)) * kGroupBytes; }
  static size_t input_bytes(int slots, int columns) {
    return parts_of(columns, kAffineGroup) * sizeof(AffineInput) * slots;
  }

  static void pack(const float* values, int slot, const Inputs& inputs) {
    constexpr int kVectors = kAffineGroup / kLanes;
    AffineInput* to = reinterpret_cast<AffineInput*>(inputs.data + input_bytes(slot, inputs.columns));
    for (int column = 0; column < inputs.columns; column += kAffineGroup, ++to) {
      Floats group[kVectors], sizes{}, spoilt{};
      for (int i = 0; i < kVectors; ++i) {
        group[i] = load_some(values + column + i * kLanes, inputs.columns - column - i * kLanes);
        sizes = larger(sizes, magnitude(group[i])), spoilt += group[i] - group[i];
      }
      const float size = largest_of(sizes) + sum_of(spoilt), factor = size > 1e-30f ? 127 / size : 0;
      Words sums[2] = {};
      uint32_t integers[kAffineGroup];
      for (int i = 0; i < kVectors; ++i) {
        const Words levels = as_integers(group[i] * factor);
        sums[2 * i / kVectors] += levels;
        store(integers + i * kLanes, levels);
      }
      for (int i = 0; i < kAffineGroup; ++i) to->bytes[i] = int8_t(integers[i]);
      to->sums[0] = sum_of_words(sums[0]), to->sums[1] = sum_of_words(sums[1]);
      to->scale = size / 127, to->sum = int32_t(to->sums[0] + to->sums[1]) * to->scale;
    }
  }

  TIDAR_INLINE static Words accumulated(Words sums, Words w, Words x) {
#ifndef TIDAR_DOT_BYTES
    if constexpr (format == Format::affine8)  // The sum of two whole products may not fit into 16 bits.
      return Bytes::accumulated(sums, w & 0x7f7f7f7f, x) + sum_of_halves(dot_pairs(w & 0x80808080, x));
#endif
    return Bytes::accumulated(sums, w, x);
  }

  // Computes one panel for `slots` slots.
  template <int slots>
  [[gnu::noinline]] static Reader run(const char* panel, int rows, const Inputs& all, int slot, Outputs outputs,
                                      Reader ahead) {
    Floats totals[slots][2] = {};
    const size_t groups = parts_of(all.columns, kAffineGroup);
    const AffineInput* inputs = reinterpret_cast<const AffineInput*>(all.data) + slot * groups;
    for (const AffineInput* end = inputs + groups; inputs < end; ++inputs, panel += kGroupBytes) {
      ahead.next();
      if constexpr (kVectorBytes == 64) ahead.next();
      TIDAR_UNROLLED
      for (int run = 0; run < kRuns; ++run) {
        Words sums[slots][2];
        TIDAR_UNROLLED
        for (int s = 0; s < slots; ++s) {
          const uint32_t* halves = inputs[s * groups].sums;
          sums[s][0] = sums[s][1] = splat_word(kLack * (kIsSplit ? halves[run] : halves[0] + halves[1]));
        }
        TIDAR_UNROLLED_BY_4
        for (int step = 0; step < kWords / kRuns; ++step) {
          const int word = run * (kWords / kRuns) + step;
          ahead.next();
          if constexpr (kVectorBytes == 64) ahead.next();
          TIDAR_UNROLLED
          for (int part = 0; part < Bytes::kParts; ++part) {
            const char* from = afresh(panel + (2 + 2 * word) * kVectorBytes);
            const Words a = Bytes::part_of(load<Words>(from), part);
            const Words b = Bytes::part_of(load<Words>(from + kVectorBytes), part);
            TIDAR_UNROLLED
            for (int s = 0; s < slots; ++s) {
              const Words x = repeated_word(inputs[s * groups].bytes + 4 * (word * Bytes::kParts + part));
              sums[s][0] = in_register(accumulated(sums[s][0], a, x));
              sums[s][1] = in_register(accumulated(sums[s][1], b, x));
            }
          }
        }
        TIDAR_UNROLLED
        for (int half = 0; half < 2; ++half) {
          const char* numbers = panel + half * kVectorBytes / 2;
          const Floats scales = load_f16(numbers + run * kVectorBytes), offsets = load_f16(numbers + kVectorBytes);
          TIDAR_UNROLLED
          for (int s = 0; s < slots; ++s) {
            const Floats sum = __builtin_convertvector(Integers(Bytes::total_of(sums[s][half])), Floats);
            totals[s][half] = fused(sum, scales * inputs[s * groups].scale, totals[s][half]);
            if constexpr (!kIsSplit) totals[s][half] = fused(offsets, splat(inputs[s * groups].sum), totals[s][half]);
          }
        }
      }
    }
    for (int s = 0; s < slots; ++s)
      for (int row = 0; row < rows; row += kLanes)
        store_some(outputs.data + s * outputs.stride + row, totals[s][row / kLanes], rows - row, outputs.adds);
    return ahead;
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    const size_t requests = size_t(1 + kWords) * (kVectorBytes == 64 ? 2 : 1) * parts_of(weights.columns, kAffineGroup);
    multiply_panels<AffineTile>(weights, first_row, inputs, outputs, next, requests);
  }
};

}  // namespace
}  // namespace tidar
