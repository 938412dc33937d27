// How the keys and values of one head lie in the cache, for attention on the vector units.
//
// The cache is made of lines of two vectors. A line of keys holds one dimension of consecutive entries, and a line of
// values consecutive dimensions of one entry. So both products of attention are sums of lines, each times one factor.
// The lines lie in the order in which they are summed, which the CPU reads fastest.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

constexpr int kLine = 2 * kLanes;

// These two return where the keys, or the values, start in the page with an entry.
TIDAR_INLINE char* page_keys(const Entries& entries, unsigned index) { return entries.pages[index / kPageEntries]; }
TIDAR_INLINE char* page_values(const Entries& entries, int index) {
  return page_keys(entries, index) + entries.keys_bytes;
}

// Where lines of `bytes` bytes lie, if each is shared by `depth` dimensions of keys, or by as many entries of values.
template <int bytes, int depth>
struct LinePlaces {
  static constexpr int kBytes = bytes, kDepth = depth;
  // Within a page, a strip has the same dimensions of the values of all entries.
  static constexpr int kPage = kPageEntries, kStripBytes = kPage / kDepth * kBytes;

  static size_t page_bytes(const Entries& entries) { return parts_of(entries.width, kLine) * kStripBytes; }

  // These two return the first line with an entry's keys, or with its values.
  static char* keys_of(const Entries& entries, int index) {
    return page_keys(entries, index) + size_t(index % kPage / kLine) * parts_of(entries.width, kDepth) * kBytes;
  }
  static char* values_of(const Entries& entries, int index) {
    return page_values(entries, index) + index % kPage / kDepth * kBytes;
  }
};

// Lines that are multiplied in float32.
template <Format format>
struct Lines : LinePlaces<kLine*(format == Format::f32 ? 4 : 2), 1> {
  using Places = typename Lines::LinePlaces;
  using Places::kBytes;
  using Places::keys_of;
  using Places::kStripBytes;
  using Places::values_of;
  static constexpr int kSize = kBytes / kLine;

  // In bfloat16, a word holds a lane of the first vector and the same lane of the second.
  static int offset_of(int index) {
    return kSize * (format == Format::f32 ? index : index % kLanes * 2 + index / kLanes);
  }

  TIDAR_INLINE static Floats vector_of(const char* line, int half) {
    if constexpr (format == Format::f32)
      return load<Floats>(line + half * kVectorBytes);
    else
      return half ? odd_of(load<Words>(line)) : even_of(load<Words>(line));
  }

  static void put(const Entries& entries, int index, const float* key, const float* value) {
    char *keys = keys_of(entries, index) + offset_of(index % kLine), *values = values_of(entries, index);
    for (int first = 0; first < entries.width; first += kLanes) {
      const int count = lesser(kLanes, entries.width - first);
      const Floats piece = load_some(key + first, count);
      const Words bits = format == Format::f32 ? Words(piece) : Words(nearest_bf16(piece)) >> 16;
      for (int lane = 0; lane < count; ++lane, keys += kBytes)
        format == Format::f32 ? store(keys, uint32_t(bits[lane])) : store(keys, uint16_t(bits[lane]));
    }
    for (int first = 0; first < entries.width; first += kLine, values += kStripBytes) {
      const int left = entries.width - first;
      const Floats a = load_some(value + first, left);
      const Floats b = load_some(value + first + kLanes, left - kLanes);
      if constexpr (format == Format::f32)
        store(values, a), store(values + kVectorBytes, b);
      else
        store(values, bf16_pairs(a, b));
    }
  }

  static void get(const Entries& entries, int index, float* key, float* value) {
    const char* keys = keys_of(entries, index) + offset_of(index % kLine);
    for (int i = 0; i < entries.width; ++i, keys += kBytes)
      store(key + i, format == Format::f32 ? load<uint32_t>(keys) : uint32_t(load<uint16_t>(keys)) << 16);
    const char* values = values_of(entries, index);
    for (int first = 0; first < entries.width; first += kLanes)
      store_some(value + first, vector_of(values + first / kLine * kStripBytes, first / kLanes % 2),
                 entries.width - first);
  }

  // Writes `kLine` numbers as the factors of as many lines.
  TIDAR_INLINE static void store_factors(float* to, Floats a, Floats b) {
    store(to, a);
    store(to + kLanes, b);
  }

  TIDAR_INLINE static Floats accumulated(Floats sums, Floats vector, Floats factor) {
    return fused(vector, factor, sums);
  }

  // Returns a vector of the values of `kDepth` entries that may lie anywhere, as `vector_of` would.
  TIDAR_INLINE static Floats values_at(const Entries& entries, const int* indices, int vector) {
    return vector_of(values_of(entries, indices[0]) + vector / 2 * kStripBytes, vector % 2);
  }
};

#ifdef TIDAR_BF16
// Lines of bfloat16 pairs, whose factors are such pairs too. That takes half as many instructions.
//
// A word of the keys has two dimensions of one entry, and a word of the values one dimension of two entries.
struct PairedLines : LinePlaces<2 * kVectorBytes, 2> {
  TIDAR_INLINE static Floats vector_of(const char* line, int half) { return load<Floats>(line + half * kVectorBytes); }

  // Returns how far one vector of an entry's values lies from its first.
  static int offset_of(int vector) { return vector / 2 * kStripBytes + vector % 2 * kVectorBytes; }

  static void put(const Entries& entries, int index, const float* key, const float* value) {
    char *keys = keys_of(entries, index) + index % kLine * 4, *values = values_of(entries, index);
    for (int first = 0; first < entries.width; first += kLine) {
      const int left = entries.width - first;
      const Words pairs = narrowed(load_some(key + first, left), load_some(key + first + kLanes, left - kLanes));
      for (int pair = 0; pair < lesser(kLanes, parts_of(left, 2)); ++pair, keys += kBytes)
        store(keys, uint32_t(pairs[pair]));
    }
    for (int first = 0; first < entries.width; first += kLanes)
      store_halves(values + offset_of(first / kLanes), index % 2,
                   nearest_bf16(load_some(value + first, entries.width - first)));
  }

  static void get(const Entries& entries, int index, float* key, float* value) {
    const char *keys = keys_of(entries, index) + index % kLine * 4, *values = values_of(entries, index);
    for (int i = 0; i < entries.width; ++i)
      store(key + i, uint32_t(load<uint16_t>(keys + i / 2 * kBytes + i % 2 * 2)) << 16);
    for (int first = 0; first < entries.width; first += kLanes)
      store_some(value + first, load_halves(values + offset_of(first / kLanes), index % 2), entries.width - first);
  }

  TIDAR_INLINE static void store_factors(float* to, Floats a, Floats b) { store(to, narrowed(a, b)); }

  TIDAR_INLINE static Floats accumulated(Floats sums, Floats vector, Floats factor) {
    return dot_bf16(sums, vector, factor);
  }

  TIDAR_INLINE static Floats values_at(const Entries& entries, const int* indices, int vector) {
    const auto bits_of = [&](int index) {
      return Words(load_halves(values_of(entries, index) + offset_of(vector), index % 2));
    };
    return Floats(bits_of(indices[0]) >> 16 | bits_of(indices[1]));
  }
};
#endif

}  // namespace
}  // namespace tidar
