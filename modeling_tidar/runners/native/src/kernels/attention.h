// Attention of a few queries over the entries of one head.
//
// The cache is made of lines of two vectors. A line of keys holds one dimension of consecutive entries, and a line of
// values consecutive dimensions of one entry. So both products are sums of lines, each times one number.
#pragma once

#include "elementwise.h"

namespace tidar {
namespace {

constexpr int kLine = 2 * kLanes;

// Returns the entry at `index` in a slot's list.
TIDAR_INLINE int entry_at(const Sight& sight, int index) {
  return index < sight.shared ? index : sight.extras[index - sight.shared];
}

// Turns scores by entry into weights by index in the slot's list, which are 0 from `begin` up to what it sees.
// Returns their sum, with the weight of the sink.
inline float weigh(float* scores, int begin, const Query& query, float cap) {
  const Sight& sight = query.sight;
  for (int i = greater(0, sight.first - sight.shared); i < sight.extra_count; ++i)
    scores[sight.shared + i] = scores[sight.extras[i]];
  const int count = sight.shared + sight.extra_count, end = parts_of(count, kLanes) * kLanes;
  if (cap) scale(scores + sight.first, count - sight.first, 1, cap);
  for (int i = begin; i < sight.first; ++i) scores[i] = -__builtin_inff();
  for (int i = count; i < end; ++i) scores[i] = -__builtin_inff();
  Floats largest = splat(query.sink), sums{};
  for (int i = begin; i < end; i += kLanes) largest = larger(largest, load<Floats>(scores + i));
  const float top = largest_of(largest);
  for (int i = begin; i < end; i += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + i) - top);
    store(scores + i, weights);
    sums += weights;
  }
  return sum_of(sums) + exponential(splat(query.sink - top))[0];
}

template <Format format>
struct Lines {
  static constexpr int kQueries = kRegisters == 32 ? 12 : 6;
  static constexpr int kSize = format == Format::f32 ? 4 : 2, kBytes = kLine * kSize;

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

  static char* keys_of(const Entries& entries, int index) {
    return entries.keys + size_t(index / kLine) * entries.width * kBytes;
  }
  static size_t value_bytes(const Entries& entries) { return parts_of(entries.width, kLine) * kBytes; }

  static void put(const Entries& entries, int index, const float* key, const float* value) {
    char *keys = keys_of(entries, index) + offset_of(index % kLine),
         *values = entries.values + index * value_bytes(entries);
    for (int first = 0; first < entries.width; first += kLanes) {
      const int count = lesser(kLanes, entries.width - first);
      const Floats piece = load_some(key + first, count);
      const Words bits = format == Format::f32 ? Words(piece) : Words(nearest_bf16(piece)) >> 16;
      for (int lane = 0; lane < count; ++lane, keys += kBytes)
        format == Format::f32 ? store(keys, uint32_t(bits[lane])) : store(keys, uint16_t(bits[lane]));
    }
    for (int first = 0; first < entries.width; first += kLine, values += kBytes) {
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
    const char* values = entries.values + index * value_bytes(entries);
    for (int first = 0; first < entries.width; first += kLanes)
      store_some(value + first, vector_of(values + first / kLine * kBytes, first / kLanes % 2), entries.width - first);
  }

  // For each of `queries` queries, sums `count` lines times its `factors` into `sums`. Those of two queries lie
  // `stride` apart.
  template <int queries>
  [[gnu::noinline]] static void mix(const float* factors, const char* line, size_t line_stride, int count, float* sums,
                                    bool adds, size_t stride, uintptr_t ahead) {
    Floats totals[queries][2];
    TIDAR_UNROLLED
    for (int q = 0; q < queries; ++q) {
      totals[q][0] = adds ? load<Floats>(sums + q * stride) : Floats{};
      totals[q][1] = adds ? load<Floats>(sums + q * stride + kLanes) : Floats{};
    }
    Prefetcher prefetcher{ahead, kBytes};
    for (int i = 0; i < count; ++i, line += line_stride) {
      prefetcher.next();
      const Floats a = vector_of(line, 0), b = vector_of(line, 1);
      TIDAR_UNROLLED
      for (int q = 0; q < queries; ++q) {
        const Floats factor = splat(factors[q * stride + i]);
        totals[q][0] = fused(a, factor, totals[q][0]), totals[q][1] = fused(b, factor, totals[q][1]);
      }
    }
    TIDAR_UNROLLED
    for (int q = 0; q < queries; ++q)
      store(sums + q * stride, totals[q][0]), store(sums + q * stride + kLanes, totals[q][1]);
  }

  static void attend(const Entries& entries, const Query* queries, int count, float factor, float cap, float* scratch,
                     size_t stride) {
    // A line of the scratch holds a query, its output and its scores.
    const int width = entries.width, room = parts_of(width, kLine) * kLine;
    float *scaled = scratch, *outputs = scratch + room, *scores = scratch + 2 * room, totals[kQueries];
    int first = queries[0].sight.first, shared = queries[0].sight.shared, end = 0;
    for (int q = 0; q < count; ++q) {
      const Sight& sight = queries[q].sight;
      first = lesser(first, sight.first), shared = lesser(shared, sight.shared);
      end = greater(end, entry_at(sight, sight.shared + sight.extra_count - 1) + 1);
      for (int i = 0; i < width; ++i) scaled[q * stride + i] = queries[q].query[i] * factor;
      memset(outputs + q * stride, 0, room * sizeof(float));
    }
    auto mix_all = mix<1>;
    with_constant<kQueries>(count, [&]<int size>() { mix_all = mix<size>; });

    const int begin = first / kLine * kLine;
    for (int index = begin; index < end; index += kLine) {
      const char* keys = keys_of(entries, index);
      mix_all(scaled, keys, kBytes, width, scores + index, false, stride, uintptr_t(keys) + 2 * width * kBytes);
    }
    for (int q = 0; q < count; ++q) totals[q] = weigh(scores + q * stride, begin, queries[q], cap);

    // The entries that all queries have in common, a few at a time so that they stay in the first cache.
    constexpr int kChunk = 64;
    const size_t bytes = value_bytes(entries);
    for (int index = first; index < shared; index += kChunk)
      for (int line = 0; line < room / kLine; ++line) {
        const char* values = entries.values + index * bytes;
        mix_all(scores + index, values + line * kBytes, bytes, lesser(kChunk, shared - index), outputs + line * kLine,
                true, stride, uintptr_t(values) + kChunk * (bytes + line * kBytes));
      }
    for (int q = 0; q < count; ++q) {
      const Sight& sight = queries[q].sight;
      float* output = outputs + q * stride;
      for (int index = greater(shared, sight.first); index < sight.shared + sight.extra_count; ++index) {
        const char* line = entries.values + entry_at(sight, index) * bytes;
        const Floats weight = splat(scores[q * stride + index]);
        for (float* to = output; to < output + room; to += kLine, line += kBytes) {
          store(to, fused(vector_of(line, 0), weight, load<Floats>(to)));
          store(to + kLanes, fused(vector_of(line, 1), weight, load<Floats>(to + kLanes)));
        }
      }
      const float inverse = 1 / totals[q];
      for (int i = 0; i < width; ++i) queries[q].output[i] = output[i] * inverse;
    }
  }
};

}  // namespace
}  // namespace tidar
