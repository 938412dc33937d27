// Products with 8-bit and 4-bit weights.
//
// Columns come in groups, and a row has a scale for each. So does each slot, whose inputs become integers too. Both are
// first turned by a Hadamard matrix. That leaves their product as it is, and spreads a large value over its group.
//
// A panel is two vectors of rows, one row in each lane. For each group it holds a vector with their bfloat16 scales,
// and then pairs of vectors of words. A word has 4 or 8 columns of its row.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

constexpr int kPanelRows = 2 * kLanes;

// The stages of a Hadamard transform that mix whole vectors.
template <int count>
TIDAR_INLINE void mix_vectors(Floats* values) {
  if constexpr (count > 1) {
    mix_vectors<count / 2>(values);
    mix_vectors<count / 2>(values + count / 2);
    TIDAR_UNROLLED
    for (int i = 0; i < count / 2; ++i) {
      const Floats a = values[i], b = values[i + count / 2];
      values[i] = a + b, values[i + count / 2] = a - b;
    }
  }
}

// Those that mix the lanes of one vector.
template <int distance = 1>
TIDAR_INLINE Floats mix_lanes(Floats values) {
  if constexpr (distance == kLanes)
    return values;
  else {
    const Floats signs = shuffled(splat(1), splat(-1), [](int lane) { return lane & distance ? kLanes : 0; });
    return mix_lanes<2 * distance>(fused(values, signs, swapped<distance>(values)));
  }
}

// With `Halves` for `Parts`, each half of the words is summed by itself.
template <class Parts = Words, int distance = kLanes / 2>
TIDAR_INLINE uint32_t sum_of_words(Words words) {
  if constexpr (distance == 0)
    return words[0];
  else
    return sum_of_words<Parts, distance / 2>(Words(Parts(words) + Parts(swapped<distance>(Floats(words)))));
}

// One pass of some slots over a panel. The pointers are to its first row and slot.
struct PanelPass {
  const char *panel, *inputs;
  size_t groups;
  int rows;
  Outputs outputs;
};

// Sets a pass's `totals` to zero, and asks for the lines that they will go to, which may have to come from memory.
template <int slots>
TIDAR_INLINE void start_totals(const PanelPass& pass, Floats (&totals)[slots][2]) {
  TIDAR_UNROLLED
  for (int s = 0; s < slots; ++s) {
    totals[s][0] = totals[s][1] = Floats{};
    for (int row = 0; row < kPanelRows; row += 16)
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(pass.outputs.data + s * pass.outputs.stride) + 4 * row), 1);
  }
}

// Out of line, so that the common case keeps its totals in registers.
[[gnu::noinline]] inline void store_short_panel(float* to, Floats first, Floats second, int rows, bool adds) {
  store_some(to, first, rows, adds);
  if (rows > kLanes) store_some(to + kLanes, second, rows - kLanes, adds);
}

template <int slots>
TIDAR_INLINE void store_totals(const PanelPass& pass, const Floats (&totals)[slots][2]) {
  const auto [data, stride, adds] = pass.outputs;
  if (pass.rows == kPanelRows) {
    TIDAR_UNROLLED
    for (int s = 0; s < slots; ++s) {
      store_some(data + s * stride, totals[s][0], kLanes, adds);
      store_some(data + s * stride + kLanes, totals[s][1], kLanes, adds);
    }
    return;
  }
  Floats copies[slots][2];
  TIDAR_UNROLLED
  for (int s = 0; s < slots; ++s) copies[s][0] = totals[s][0], copies[s][1] = totals[s][1];
  for (int s = 0; s < slots; ++s) store_short_panel(data + s * stride, copies[s][0], copies[s][1], pass.rows, adds);
}

// Computes the task that starts at `first_row`. A pass makes `Tile::kRequests` for what lies ahead in each group.
template <class Tile>
void multiply_panels(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                     const Ahead& next) {
  const size_t bytes = Tile::panel_bytes(weights.columns), groups = bytes / Tile::kGroupBytes;
  const size_t slot_bytes = Tile::input_bytes(1, inputs.columns);
  const char* panel = weights.data + first_row / kPanelRows * bytes;
  const int passes = parts_of(inputs.slots, Tile::kMostSlots), end = lesser(first_row + kTaskRows, weights.rows);
  const int fewest = inputs.slots / passes, longer_passes = inputs.slots % passes;
  typename Tile::Reader ahead(next, Tile::kRequests * groups * passes * (kTaskRows / kPanelRows));
  for (int row = first_row; row < end; row += kPanelRows, panel += bytes) {
    for (int index = 0, slot = 0; index < passes; ++index) {
      const int count = fewest + (index < longer_passes);
      const PanelPass pass{panel,
                           inputs.data + slot * slot_bytes,
                           groups,
                           lesser(kPanelRows, end - row),
                           {outputs.data + slot * outputs.stride + row, outputs.stride, outputs.adds}};
      with_constant<Tile::kMostSlots>(count, [&]<int size>() { Tile::template run<size>(pass, ahead); });
      slot += count;
    }
  }
}

template <Format format>
struct IntTile {
  static constexpr bool kNibbles = format == Format::int4;
#ifdef TIDAR_DOT_BYTES
  static constexpr float kLargestInput = 127;
#else
  static constexpr float kLargestInput = kNibbles ? 127 : 63;  // The sum of two products must fit into 16 bits.
#endif
#ifdef TIDAR_NEON
  static constexpr int kZero = kNibbles ? 8 : 0;
#else
  static constexpr int kZero = kNibbles ? 8 : 128;  // What is stored for a weight of 0.
#endif
#ifdef TIDAR_AMX
  using Reader = Turns<4>;  // On such a Xeon, a step took 11% to 19% less time than with 1, and 2 and 8 gained less.
#else
  using Reader = Turns<1>;
#endif
  static constexpr int kGrain = 1, kVectors = kGroup / kLanes;
  static constexpr int kWordColumns = kNibbles ? 8 : 4, kWords = kGroup / kWordColumns;
  // The words of inputs that go with one word of weights.
  static constexpr int kParts = kNibbles ? 2 : 1;
  static constexpr int kGroupBytes = (1 + 2 * kWords) * kVectorBytes;
  static constexpr int kMostSlots = kRegisters == 32 ? 8 : 5;
  static constexpr int kRequests = 1 + kWords * (kVectorBytes == 64 ? 2 : 1);

  // Returns the lowest bit, in its word, of one of the word's columns.
  static constexpr int shift_of(int column) { return column % 4 * 8 + column / 4 * 4; }

  TIDAR_INLINE static Words part_of(Words weights, int part) {
    return kNibbles ? (weights >> 4 * part) & 0x0f0f0f0f : weights;
  }

#ifdef TIDAR_DOT_BYTES
  TIDAR_INLINE static Words accumulated(Words sums, Words w, Words x) { return dot_bytes(sums, w, x); }
  TIDAR_INLINE static Words total_of(Words sums) { return sums; }
  static uint32_t start_of(Words offsets) { return sum_of_words(offsets); }
#else
  // Nibbles are summed in the two halves of a word. On the way a half may wrap around, but its final sum fits.
  TIDAR_INLINE static Words accumulated(Words sums, Words w, Words x) {
    return kNibbles ? Words(Halves(sums) + dot_pairs(w, x)) : sums + sum_of_halves(dot_pairs(w, x));
  }
  TIDAR_INLINE static Words total_of(Words sums) { return kNibbles ? sum_of_halves(Halves(sums)) : sums; }
  static uint32_t start_of(Words offsets) {
    if (!kNibbles) return sum_of_words(offsets);
    const auto half_of_lane = [](int lane) { return lane & 2 ? kLanes + lane : lane; };
    return sum_of_words<Halves>(Words(shuffled(Floats(offsets & 0xffff), Floats(offsets << 16), half_of_lane)));
  }
#endif

  // One group of one slot's inputs. They lie slot by slot.
  struct Input {
    uint8_t bytes[kGroup];
    uint32_t start;  // Of each sum. It makes up for `kZero`.
    float scale;
  };

  static size_t panel_bytes(int columns) { return size_t(parts_of(columns, kGroup)) * kGroupBytes; }
  static size_t input_bytes(int slots, int columns) { return parts_of(columns, kGroup) * sizeof(Input) * slots; }

  // Turns a group of `values`, of which `count` are there, and returns the largest size among the results.
  TIDAR_INLINE static float turn(const float* values, const float* scales, int count, Floats* turned) {
    Floats group[kVectors];
    TIDAR_UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      group[i] = load_some(values + i * kLanes, count - i * kLanes);
      if (scales) group[i] *= load_some(scales + i * kLanes, count - i * kLanes);
      group[i] = mix_lanes(group[i]);
    }
    mix_vectors<kVectors>(group);
    Floats sizes = magnitude(group[0]);
    TIDAR_UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      sizes = larger(sizes, magnitude(group[i]));
      turned[i] = group[i];
    }
    return largest_of(sizes);
  }

  TIDAR_INLINE static void round_group(const Floats* turned, float size, Input& to) {
    const float factor = size > 1e-30f ? kLargestInput / size : 0;
    Words sums{};
    uint32_t integers[kGroup];
    TIDAR_UNROLLED
    for (int i = 0; i < kVectors; ++i) {
      const Words levels = as_integers(turned[i] * factor);
      sums += levels;
      store(integers + i * kLanes, levels);
    }
    for (int i = 0; i < kGroup; ++i) to.bytes[i] = uint8_t(integers[i]);
    to.start = start_of(sums * uint32_t(-kZero));
    to.scale = size / (kLargestInput * kGroup);  // The two turns multiply a product by `kGroup`.
  }

  // Each step of a group waits for the one before it. In two loops over several groups, the CPU overlaps more of them.
  static void pack(const float* values, int slot, const Inputs& inputs) {
    constexpr int kBatch = 16;
    const int columns = inputs.columns, groups = parts_of(columns, kGroup);
    const float* all_scales = inputs.scales;
    Input* to = reinterpret_cast<Input*>(inputs.data + input_bytes(slot, columns));
    for (int first = 0; first < groups; first += kBatch) {
      const int count = lesser(kBatch, groups - first);
      Floats turned[kBatch][kVectors];
      float sizes[kBatch];
      for (int i = 0, column = first * kGroup; i < count; ++i, column += kGroup) {
        const float* scales = all_scales ? all_scales + column : nullptr;
        sizes[i] = column + kGroup <= columns ? turn(values + column, scales, kGroup, turned[i])
                                              : turn(values + column, scales, columns - column, turned[i]);
      }
      for (int i = 0; i < count; ++i) round_group(turned[i], sizes[i], to[first + i]);
    }
  }

  // Computes one panel for `slots` slots.
  template <int slots>
  [[gnu::noinline]] static void run(const PanelPass& pass, Reader& reader) {
    Floats totals[slots][2];
    start_totals(pass, totals);
    Reader ahead = reader;
    const size_t groups = pass.groups;
    const char* panel = pass.panel;
    const Input* inputs = reinterpret_cast<const Input*>(pass.inputs);
    for (const Input* end = inputs + groups; inputs < end; ++inputs, panel += kGroupBytes) {
      Words sums[slots][2];
      TIDAR_UNROLLED
      for (int s = 0; s < slots; ++s) sums[s][0] = sums[s][1] = splat_word(inputs[s * groups].start);
      ahead.next();
      TIDAR_UNROLLED_BY_4
      for (int word = 0; word < kWords; ++word) {
        ahead.next();
        if constexpr (kVectorBytes == 64) ahead.next();
        TIDAR_UNROLLED
        for (int part = 0; part < kParts; ++part) {
          const char* from = afresh(panel + (1 + 2 * word) * kVectorBytes);
          const Words a = part_of(load<Words>(from), part), b = part_of(load<Words>(from + kVectorBytes), part);
          TIDAR_UNROLLED
          for (int s = 0; s < slots; ++s) {
            const Words x = repeated_word(inputs[s * groups].bytes + 4 * (word * kParts + part));
            sums[s][0] = in_register(accumulated(sums[s][0], a, x));
            sums[s][1] = in_register(accumulated(sums[s][1], b, x));
          }
        }
      }
      const Words scales = load<Words>(panel);
      TIDAR_UNROLLED
      for (int s = 0; s < slots; ++s) {
        TIDAR_UNROLLED
        for (int half = 0; half < 2; ++half) {
          const Floats sum = __builtin_convertvector(Integers(total_of(sums[s][half])), Floats);
          totals[s][half] =
              fused(sum, (half ? odd_of(scales) : even_of(scales)) * inputs[s * groups].scale, totals[s][half]);
        }
      }
    }
    reader = ahead;
    store_totals(pass, totals);
  }

  static void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs,
                       const Ahead& next) {
    multiply_panels<IntTile>(weights, first_row, inputs, outputs, next);
  }
};

}  // namespace
}  // namespace tidar
