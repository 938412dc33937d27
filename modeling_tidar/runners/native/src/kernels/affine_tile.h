// Products with the values of GGUF files. This is `IntTile` with smaller groups, an offset, and no Hadamard turn.
//
// For each group a panel holds one or two vectors of numbers, one number for each row in each, and then its words.
// `formats.h` says what those mean. The formats differ in how a word becomes bytes. All take the same inputs, so one
// projection may mix them.
#pragma once

#include "int_tile.h"

namespace tidar {
namespace {

// One group of one slot's inputs. They lie slot by slot.
struct AffineInput {
  int8_t bytes[kAffineGroup];
  uint32_t starts[2];  // Of a split format's sum over each half. They make up for `kSplitZero`.
  float scale, sum;    // The sum of all is scaled.
};

// The byte that the weight 0 of a split format becomes.
constexpr int kSplitZero = 32;

// These two compare the bits of numbers without a sign. So NaN is the largest, and spoils what it is a part of.
TIDAR_INLINE Floats larger_size(Floats a, Floats b) {
  return Floats(Integers(a) > Integers(b) ? Integers(a) : Integers(b));
}

template <int distance = kLanes / 2>
TIDAR_INLINE float largest_size(Floats sizes) {
  if constexpr (distance == 0)
    return sizes[0];
  else
    return largest_size<distance / 2>(larger_size(sizes, swapped<distance>(sizes)));
}

template <Format format>
struct AffineTile {
  static constexpr GroupShape kShape = group_shape(format);
  static constexpr bool kIsSplit = is_split(format), kHasTable = has_table(format);
  static constexpr bool kHasSignedBytes = IntTile<Format::int8>::kZero == 0;
  // Where a CPU cannot sum in 32 bits at once, those sums that fit stay in 16, as those of `int4` do.
  using Sums = IntTile<format == Format::affine4 || kIsSplit ? Format::int4 : Format::int8>;
  using Reader = typename Sums::Reader;
  using Input = AffineInput;
  static constexpr int kGrain = 1, kQuads = kAffineGroup / 4, kWords = kShape.words();
  static constexpr int kGroupBytes = (kShape.numbers + 2 * kWords) * kVectorBytes;
  static constexpr int kMostSlots = kRegisters == 32 ? 6 : 4;
  static constexpr int kRequests = (1 + kWords) * (kVectorBytes == 64 ? 2 : 1);
  // A group is summed in this many runs, each with a scale of its own.
  static constexpr int kRuns = kIsSplit ? 2 : 1;

  // By how much a byte of `bytes_of` exceeds the integer that the scale multiplies. A split format has its starts.
  static constexpr int excess() {
    if (kHasSignedBytes) return format == Format::affine8 ? -128 : 0;
    if (format == Format::mxfp4) return 12;
    return format == Format::nonlinear4 ? 128 : 0;
  }
  static constexpr int kExcess = excess();

  static size_t panel_bytes(int columns) { return size_t(parts_of(columns, kAffineGroup)) * kGroupBytes; }
  static size_t input_bytes(int slots, int columns) {
    return parts_of(columns, kAffineGroup) * sizeof(AffineInput) * slots;
  }

  static void pack(const float* values, int slot, const Inputs& inputs) {
    constexpr int kVectors = kAffineGroup / kLanes;
    AffineInput* to = reinterpret_cast<AffineInput*>(inputs.data + input_bytes(slot, inputs.columns));
    for (int column = 0; column < inputs.columns; column += kAffineGroup, ++to) {
      Floats group[kVectors], sizes{};
      for (int i = 0; i < kVectors; ++i) {
        group[i] = load_some(values + column + i * kLanes, inputs.columns - column - i * kLanes);
        sizes = larger_size(sizes, magnitude(group[i]));
      }
      const float size = largest_size(sizes), factor = size > 1e-30f ? 127 / size : 0;
      Words sums[2] = {};
      uint32_t integers[kAffineGroup];
      for (int i = 0; i < kVectors; ++i) {
        const Words levels = as_integers(group[i] * factor);
        sums[2 * i / kVectors] += levels;
        store(integers + i * kLanes, levels);
      }
      for (int i = 0; i < kAffineGroup; ++i) to->bytes[i] = int8_t(integers[i]);
      Words both{};
      for (int run = 0; run < 2; ++run) {
        to->starts[run] = IntTile<Format::int4>::start_of(sums[run] * uint32_t(-kSplitZero));
        both += IntTile<Format::int4>::total_of(splat_word(to->starts[run]));
      }
      to->scale = size / 127;
      to->sum = int32_t(both[0]) / -kSplitZero * to->scale;
    }
  }

  // Returns a quad of one vector of rows, with one byte for each column. `words` is that vector's first in the group.
  TIDAR_INLINE static Words bytes_of(const char* words, int quad) {
    const QuadPlace place = place_of_quad(quad, kShape.bits);
    const char* from = words + 2 * place.word * kVectorBytes;
    Words levels = load<Words>(from) >> place.shift & place.mask;
    if (place.next_mask) levels |= load<Words>(from + 2 * kVectorBytes) << (8 - place.shift) & place.next_mask;
    if constexpr (kIsSplit) return levels + (kSplitZero - (1 << (kShape.bits - 1))) * kEachByte;
    if constexpr (kHasTable) {
      constexpr const int8_t* kTable = table_of(format);
      return look_up(Words(Bytes(repeated(reinterpret_cast<const char*>(kTable))) + uint8_t(kExcess)), levels);
    }
    return levels;
  }

  TIDAR_INLINE static Words accumulated(Words sums, Words w, Words x) {
#ifndef TIDAR_DOT_BYTES
    // The sum of two products with whole bytes may not fit into 16 bits.
    if constexpr (format == Format::affine8 || format == Format::nonlinear4)
      return Sums::accumulated(sums, w & 0x7f7f7f7f, x) + sum_of_halves(dot_pairs(w & 0x80808080, x));
#endif
    return Sums::accumulated(sums, w, x);
  }

  // Returns one of a group's numbers, for the first or the second vector of rows.
  TIDAR_INLINE static Floats number_of(const char* group, int index, int half) {
    if constexpr (kShape.is_bf16) return half ? odd_of(load<Words>(group)) : even_of(load<Words>(group));
    return load_f16(group + index * kVectorBytes + half * kVectorBytes / 2);
  }

  // Returns what a byte of 0 stands for.
  TIDAR_INLINE static Floats offsets_of(const char* group, int half, Floats scales) {
    if constexpr (kHasTable) return scales * float(-kExcess);
    if constexpr (kExcess != 0) return number_of(group, 1, half) - scales * float(kExcess);
    return number_of(group, 1, half);
  }

  // Computes one panel for `slots` slots.
  template <int slots>
  [[gnu::noinline]] static void run(const PanelPass& pass, Reader& reader) {
    Floats totals[slots][2];
    start_totals(pass, totals);
    Reader ahead = reader;
    const size_t groups = pass.groups;
    const char* panel = pass.panel;
    const AffineInput* inputs = reinterpret_cast<const AffineInput*>(pass.inputs);
    for (const AffineInput* end = inputs + groups; inputs < end; ++inputs, panel += kGroupBytes) {
      ahead.next();
      if constexpr (kVectorBytes == 64) ahead.next();
      [[maybe_unused]] Floats first_runs[slots][2];
      TIDAR_UNROLLED
      for (int run = 0; run < kRuns; ++run) {
        Words sums[slots][2];
        TIDAR_UNROLLED
        for (int s = 0; s < slots; ++s)
          sums[s][0] = sums[s][1] = kIsSplit ? repeated_word(inputs[s * groups].starts + run) : Words{};
        TIDAR_UNROLLED
        for (int step = 0; step < kQuads / kRuns; ++step) {
          const int quad = run * (kQuads / kRuns) + step;
          if (quad * kShape.bits % 8 < kShape.bits) {  // Once for each word.
            ahead.next();
            if constexpr (kVectorBytes == 64) ahead.next();
          }
          const char* words = afresh(panel) + kShape.numbers * kVectorBytes;
          const Words a = bytes_of(words, quad), b = bytes_of(words + kVectorBytes, quad);
          TIDAR_UNROLLED
          for (int s = 0; s < slots; ++s) {
            const Words x = repeated_word(inputs[s * groups].bytes + 4 * quad);
            sums[s][0] = in_register(accumulated(sums[s][0], a, x));
            sums[s][1] = in_register(accumulated(sums[s][1], b, x));
          }
        }
        TIDAR_UNROLLED
        for (int half = 0; half < 2; ++half) {
          const Floats scales = number_of(panel, run, half), offsets = offsets_of(panel, half, scales);
          TIDAR_UNROLLED
          for (int s = 0; s < slots; ++s) {
            const Floats sum = __builtin_convertvector(Integers(Sums::total_of(sums[s][half])), Floats);
            const AffineInput& input = inputs[s * groups];
            Floats& total = totals[s][half];
            if constexpr (!kIsSplit)
              total = fused(offsets, splat(input.sum), fused(sum, scales * input.scale, total));
            else if (run == 0)
              first_runs[s][half] = sum * scales;
            else
              total = fused(fused(sum, scales, first_runs[s][half]), splat(input.scale), total);
          }
        }
      }
    }
    reader = ahead;
    store_totals(pass, totals);
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    multiply_panels<AffineTile>(weights, first_row, inputs, outputs, next);
  }
};

}  // namespace
}  // namespace tidar
