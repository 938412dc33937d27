// Attention over a bfloat16 cache on AMX, for up to 16 queries.
//
// Here a page has 32 entries, half a page of the cache, and holds tiles. A word of the keys has two dimensions of one
// entry, and a word of the values one dimension of two entries.
//
// AMX sums the values of each whole page of a slot's list, and the vector units those of the rest. So a page that the
// list takes from several places must first be gathered.
#pragma once

#include "amx.h"
#include "attention.h"

namespace tidar {
namespace {

// Turns scores by entry into weights by index in the slot's list, which are 0 from `begin` up to what it sees.
// Returns their sum, with the weight of the sink.
inline float weigh(float* scores, int begin, const Query& query, float cap) {
  const Sight& sight = query.sight;
  gather_extras(scores, 0, sight);
  const int count = length_of(sight), end = parts_of(count, kLanes) * kLanes;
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

struct AmxPages {
  static constexpr int kTileQueries = kTileLines, kQueries = kTileLines, kPage = 32;

  static int room_of(const Entries& entries) { return parts_of(entries.width, 32) * 32; }
  static size_t page_bytes(const Entries& entries) { return size_t(kPage) * room_of(entries) * 2; }

  // A line of the scratch holds a query, its output, its scores, and then its weights in bfloat16.
  static size_t scratch_floats(int width, int entries, int) {
    return 2 * parts_of(width, 32) * 32 + size_t(parts_of(entries, kPage)) * kPage * 3 / 2;
  }

  // An entry's keys have a word in each line from here on. Each half of a page has its own lines.
  static char* keys_of(const Entries& entries, int index) {
    return page_keys(entries, index) + index % kPageEntries / kLanes * (page_bytes(entries) / 2) + index % kLanes * 4;
  }
  // Its values have a line in each tile from here on, and there the half `index % 2` of each word.
  static char* values_of(const Entries& entries, int index) {
    return page_values(entries, index) + index % kPageEntries / kPage * page_bytes(entries) + index % kPage / 2 * 64;
  }

  TIDAR_INLINE static Words pairs_at(const float* values, int first, int count, float factor = 1) {
    return narrowed(load_some(values + first, count - first) * factor,
                    load_some(values + first + kLanes, count - first - kLanes) * factor);
  }

  static void put(const Entries& entries, int index, const float* key, const float* value) {
    char *keys = keys_of(entries, index), *values = values_of(entries, index);
    for (int first = 0; first < entries.width; first += 32) {
      const Words pairs = pairs_at(key, first, entries.width);
      for (int pair = 0; pair < kLanes; ++pair, keys += 64) store(keys, uint32_t(pairs[pair]));
    }
    for (int first = 0; first < entries.width; first += kLanes, values += kTileBytes)
      store_halves(values, index % 2, nearest_bf16(load_some(value + first, entries.width - first)));
  }

  static void get(const Entries& entries, int index, float* key, float* value) {
    const char *keys = keys_of(entries, index), *values = values_of(entries, index);
    for (int i = 0; i < entries.width; ++i)
      store(key + i, uint32_t(load<uint16_t>(keys + i / 2 * 64 + i % 2 * 2)) << 16);
    for (int first = 0; first < entries.width; first += kLanes, values += kTileBytes)
      store_some(value + first, load_halves(values, index % 2), entries.width - first);
  }

  // Writes the scores of the entries from `begin` to `end`. The lines of `queries` and `scores` are `stride` bytes
  // apart.
  static void score(const Entries& entries, const char* queries, int begin, int end, float* scores, size_t stride) {
    const size_t half = page_bytes(entries) / 2;
    finish_stores(queries);
    for (int index = begin; index < end; index += kPage) {
      const char* keys = keys_of(entries, index);
      _tile_zero(0);
      _tile_zero(1);
      for (size_t at = 0; at < half; at += kTileBytes) {
        _tile_loadd(4, queries + at / kTileLines, stride);
        _tile_loadd(6, keys + at, 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, keys + half + at, 64);
        _tile_dpbf16ps(1, 4, 7);
      }
      _tile_stored(0, scores + index, stride);
      _tile_stored(1, scores + index + kLanes, stride);
    }
    finish_stores(scores);
  }

  // Adds 32 or 64 dimensions of the values of some pages, times their bfloat16 `weights`, to `sums`.
  static void mix(const char* weights, const auto& values_in, int pages, int dimensions, float* sums, size_t stride) {
    const bool is_wide = dimensions > 32;
    finish_stores(weights), finish_stores(sums);
    _tile_loadd(0, sums, stride);
    _tile_loadd(1, sums + 16, stride);
    if (is_wide) {
      _tile_loadd(2, sums + 32, stride);
      _tile_loadd(3, sums + 48, stride);
    }
    for (int page = 0; page < pages; ++page) {
      const char* values = values_in(page);
      finish_stores(values);
      _tile_loadd(4, weights + page * 64, stride);
      _tile_loadd(5, values, 64);
      _tile_dpbf16ps(0, 4, 5);
      _tile_loadd(6, values + kTileBytes, 64);
      _tile_dpbf16ps(1, 4, 6);
      if (!is_wide) continue;
      _tile_loadd(7, values + 2 * kTileBytes, 64);
      _tile_dpbf16ps(2, 4, 7);
      _tile_loadd(5, values + 3 * kTileBytes, 64);
      _tile_dpbf16ps(3, 4, 5);
    }
    _tile_stored(0, sums, stride);
    _tile_stored(1, sums + 16, stride);
    if (is_wide) {
      _tile_stored(2, sums + 32, stride);
      _tile_stored(3, sums + 48, stride);
    }
    finish_stores(sums);
  }

  // Adds what one query takes from the entries of its list from `index` on. `weights` are floats, by index in the list.
  static void finish(const Entries& entries, const Sight& sight, int index, const float* weights, float* sums) {
    const int count = length_of(sight), room = room_of(entries);
    for (; index + kPage <= count; index += kPage)
      for (int first = 0; first < room; first += 64) {
        const int dimensions = lesser(64, room - first);
        alignas(64) char page[4][kTileBytes];
        for (int i = 0; i < kPage; ++i) {
          const int entry = entry_at(sight, index + i);
          const char* from = values_of(entries, entry) + first * 64;
          for (int tile = 0; tile < dimensions / kLanes; ++tile)
            store_halves(page[tile] + i / 2 * 64, i % 2, load_halves(from + tile * kTileBytes, entry % 2));
        }
        const Words pairs = pairs_at(weights + index, 0, kPage);
        // With no stride, all lines of a tile are this query's.
        const auto gathered = [&](int) { return page[0]; };
        mix(reinterpret_cast<const char*>(&pairs), gathered, 1, dimensions, sums + first, 0);
      }
    for (int first = 0; first < room; first += 32) {
      Floats a = load<Floats>(sums + first), b = load<Floats>(sums + first + kLanes);
      for (int i = index; i < count; ++i) {
        const int entry = entry_at(sight, i);
        const char* line = values_of(entries, entry) + first * 64;
        a = fused(load_halves(line, entry % 2), splat(weights[i]), a);
        b = fused(load_halves(line + kTileBytes, entry % 2), splat(weights[i]), b);
      }
      store(sums + first, a), store(sums + first + kLanes, b);
    }
  }

  static void attend(const Entries& entries, const Query* queries, int count, float factor, float cap, float* scratch,
                     size_t stride) {
    const int width = entries.width, room = room_of(entries);
    int first = queries[0].sight.first, shared = 0, end = 0;
    for (int q = 0; q < count; ++q) {
      const Sight& sight = queries[q].sight;
      first = lesser(first, sight.first), shared = greater(shared, sight.shared);
      end = greater(end, entry_at(sight, length_of(sight) - 1) + 1);
      for (int i = 0; i < room; i += 32)
        store(scratch + q * stride + i / 2, pairs_at(queries[q].query, i, width, factor));
    }
    const int begin = first / kPage * kPage, pages = greater(0, (shared - begin) / kPage);
    float *outputs = scratch + room, *scores = outputs + room, totals[kQueries];
    float* weights = scores + parts_of(end, kPage) * kPage;
    shape_tiles();
    score(entries, reinterpret_cast<const char*>(scratch), begin, end, scores, 4 * stride);
    for (int q = 0; q < count; ++q) {
      totals[q] = weigh(scores + q * stride, begin, queries[q], cap);
      memset(outputs + q * stride, 0, room * sizeof(float));
      for (int page = 0, index = begin; page < pages; ++page, index += kPage) {
        const bool is_shared = index + kPage <= queries[q].sight.shared;
        store(weights + q * stride + page * kLanes,
              is_shared ? pairs_at(scores + q * stride + index, 0, kPage) : Words{});
      }
    }
    for (int i = 0; i < room; i += 64) {
      const auto values_in = [&](int page) { return values_of(entries, begin + page * kPage) + i * 64; };
      mix(reinterpret_cast<const char*>(weights), values_in, pages, room - i, outputs + i, 4 * stride);
    }
    for (int q = 0; q < count; ++q) {
      const Sight& sight = queries[q].sight;
      float* output = outputs + q * stride;
      finish(entries, sight, greater(sight.shared, sight.first) / kPage * kPage, scores + q * stride, output);
      const float inverse = 1 / totals[q];
      for (int i = 0; i < width; ++i) queries[q].output[i] = output[i] * inverse;
    }
  }
};

}  // namespace
}  // namespace tidar
