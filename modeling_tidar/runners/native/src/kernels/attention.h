// Attention of some queries over the entries of one head, with an online softmax.
//
// All queries go through a page of entries while it is in the CPU's cache, and what comes next is read meanwhile. Pages
// start at fixed indices of a slot's list, and one that a slot does not see leaves its sums as they are.
#pragma once

#include "cache_lines.h"
#include "elementwise.h"

namespace tidar {
namespace {

TIDAR_INLINE int length_of(const Sight& sight) { return sight.shared + sight.extra_count; }

// Returns the entry at `index` in a slot's list.
TIDAR_INLINE int entry_at(const Sight& sight, int index) {
  return index < sight.shared ? index : sight.extras[index - sight.shared];
}

// Turns scores by entry into scores by index in the slot's list. Both start at `begin`.
TIDAR_INLINE void gather_extras(float* scores, int begin, const Sight& sight) {
  for (int index = greater(sight.first, sight.shared); index < length_of(sight); ++index)
    scores[index - begin] = scores[entry_at(sight, index) - begin];
}

template <class Layout>
struct OnlineAttention : Layout {
  using Layout::kBytes;
  using Layout::kDepth;
  // A tile is as many queries as the registers hold sums for.
  static constexpr int kTileQueries = kRegisters == 32 ? 12 : 6, kQueries = kMostQueries;
  static constexpr int kPage = Layout::kPage;
  static constexpr int kRequestsPerLine = parts_of(kBytes, 64);

  static int room_of(int width) { return parts_of(width, kLine) * kLine; }
  // A line of the scratch holds a query, its output and its scores.
  static size_t scratch_floats(int width, int, int fresh) { return 2 * room_of(width) + kPage + fresh + kLine; }

  // For each of `queries` queries, sums `count` lines times its `factors` into `sums`. Those of two queries lie
  // `stride` apart.
  template <int queries>
  [[gnu::noinline]] static Prefetcher sum_lines(const float* factors, const char* line, int count, float* sums,
                                                bool adds, size_t stride, Prefetcher ahead) {
    Floats totals[queries][2];
    TIDAR_UNROLLED
    for (int q = 0; q < queries; ++q) {
      totals[q][0] = adds ? load<Floats>(sums + q * stride) : Floats{};
      totals[q][1] = adds ? load<Floats>(sums + q * stride + kLanes) : Floats{};
    }
    for (int i = 0; i < count; ++i, line += kBytes) {
      for (int request = 0; request < kRequestsPerLine; ++request) ahead.next<true>();
      const Floats a = Layout::vector_of(line, 0), b = Layout::vector_of(line, 1);
      TIDAR_UNROLLED
      for (int q = 0; q < queries; ++q) {
        const Floats factor = splat(factors[q * stride + i]);
        totals[q][0] = Layout::accumulated(totals[q][0], a, factor);
        totals[q][1] = Layout::accumulated(totals[q][1], b, factor);
      }
    }
    TIDAR_UNROLLED
    for (int q = 0; q < queries; ++q) {
      store(sums + q * stride, totals[q][0]);
      store(sums + q * stride + kLanes, totals[q][1]);
    }
    return ahead;
  }

  // One query's softmax so far: its largest score, and the sums of its weights, which are relative to that.
  struct Softmax {
    Floats sums;
    float top;

    // Turns `count` scores into factors, and scales what the `room` floats of `output` have summed to match them.
    TIDAR_INLINE void weigh(float* scores, int count, float* output, int room) {
      Floats largest = splat(top);
      for (int i = 0; i < count; i += kLine)
        largest = larger(largest, larger(load<Floats>(scores + i), load<Floats>(scores + i + kLanes)));
      if (const float new_top = largest_of(largest); new_top > top) {
        const Floats correction = exponential(splat(top - new_top));
        for (int i = 0; i < room; i += kLanes) store(output + i, load<Floats>(output + i) * correction);
        sums *= correction;
        top = new_top;
      }
      const Floats tops = splat(top);
      Floats new_sums = sums;
      for (int i = 0; i < count; i += kLine) {
        const Floats a = exponential(load<Floats>(scores + i) - tops);
        const Floats b = exponential(load<Floats>(scores + i + kLanes) - tops);
        Layout::store_factors(scores + i / kDepth, a, b);
        new_sums += a + b;
      }
      sums = new_sums;
    }
  };

  class Tile {
   public:
    // Among its queries: the first index that any sees, how many entries all share, the longest list, and the end of
    // the entries in any list.
    int first, shared, length, end;

    void start(const Entries& entries, const Query* queries, int count, float factor, float* scratch, size_t stride) {
      entries_ = &entries, queries_ = queries, count_ = count, stride_ = stride, room_ = room_of(entries.width);
      scaled_ = scratch, outputs_ = scratch + room_, scores_ = scratch + 2 * room_;
      with_constant<kTileQueries>(count, [&]<int size>() { sum_lines_ = sum_lines<size>; });
      first = queries[0].sight.first, shared = queries[0].sight.shared, length = end = scored_end_ = 0;
      for (int q = 0; q < count; ++q) {
        const Sight& sight = queries[q].sight;
        first = lesser(first, sight.first);
        shared = lesser(shared, sight.shared);
        length = greater(length, length_of(sight));
        end = greater(end, entry_at(sight, length_of(sight) - 1) + 1);
        for (int i = 0; i < room_; i += kLine) {
          const float* from = queries[q].query + i;
          const int left = entries.width - i;
          Layout::store_factors(scaled_ + q * stride + i / kDepth, load_some(from, left) * factor,
                                load_some(from + kLanes, left - kLanes) * factor);
        }
        for (int i = 0; i < room_; i += kLanes) store(outputs_ + q * stride + i, Floats{});
        softmaxes_[q] = {Floats{}, queries[q].sink < -__FLT_MAX__ ? -__FLT_MAX__ : queries[q].sink};
      }
    }

    // A page is named by its first index.
    bool sees(int page) const { return first < page + kPage && page < length; }

    // Scores a page. Past what is shared, a list may take any later entry. So the first page
    // that reaches there scores all the rest.
    void score(int page, Prefetcher& ahead) {
      if (page < scored_end_) return;
      const bool is_shared = page + kPage <= shared;
      scored_begin_ = page;
      scored_end_ = is_shared ? page + kPage : end;
      const int lines = parts_of(entries_->width, kDepth);
      for (int index = greater(page, first / kLine * kLine); index < scored_end_; index += kLine)
        ahead = sum_lines_(scaled_, Layout::keys_of(*entries_, index), lines, scores_ + index - page, false, stride_,
                           ahead);
      for (int q = 0; !is_shared && q < count_; ++q) gather_extras(scores_ + q * stride_, page, queries_[q].sight);
    }

    // Turns the page's scores into factors.
    void weigh(int page, float cap) {
      const int count = lesser(kPage, parts_of(length - page, kLine) * kLine);
      for (int q = 0; q < count_; ++q) {
        const Sight& sight = queries_[q].sight;
        float* scores = scores_of(q, page);
        const int from = lesser(greater(sight.first - page, 0), count);
        const int to = lesser(greater(length_of(sight) - page, 0), count);
        if (cap) scale(scores + from, to - from, 1, cap);
        for (int i = 0; i < from; ++i) scores[i] = -__builtin_inff();
        for (int i = to; i < count; ++i) scores[i] = -__builtin_inff();
        softmaxes_[q].weigh(scores, count, outputs_ + q * stride_, room_);
      }
    }

    // Adds the page's values times those factors: first the ones that all queries share, and then each query's others.
    void mix(int page, Prefetcher& ahead) {
      const int begin = greater(page, first / kDepth * kDepth);
      const int shared_end = greater(begin, lesser(page + kPage, shared / kDepth * kDepth));
      const float* factors = scores_of(0, page) + (begin - page) / kDepth;
      for (int line = 0; begin < shared_end && line < room_ / kLine; ++line)
        ahead = sum_lines_(factors, Layout::values_of(*entries_, begin) + line * Layout::kStripBytes,
                           (shared_end - begin) / kDepth, outputs_ + line * kLine, true, stride_, ahead);
      for (int q = 0; shared_end < page + kPage && q < count_; ++q) mix_alone(q, page, shared_end);
    }

    void finish() const {
      for (int q = 0; q < count_; ++q) {
        const Softmax& softmax = softmaxes_[q];
        const float inverse = 1 / (sum_of(softmax.sums) + exponential(splat(queries_[q].sink - softmax.top))[0]);
        for (int i = 0, width = entries_->width; i < width; i += kLanes)
          store_some(queries_[q].output + i, load<Floats>(outputs_ + q * stride_ + i) * inverse, width - i);
      }
    }

   private:
    float* scores_of(int q, int page) const { return scores_ + q * stride_ + (page - scored_begin_); }

    // Adds the values of the page that one query's list has from `begin` on.
    void mix_alone(int q, int page, int begin) {
      const Sight sight = queries_[q].sight;
      const Entries entries = *entries_;
      const float* factors = scores_of(q, page);
      float* output = outputs_ + q * stride_;
      const int stop = lesser(page + kPage, length_of(sight)), vectors = room_ / kLanes;
      for (int index = greater(begin, sight.first / kDepth * kDepth); index < stop; index += kDepth) {
        int indices[kDepth];  // Where the list ends within them, its last entry is taken again, with a factor of 0.
        for (int i = 0; i < kDepth; ++i) indices[i] = entry_at(sight, lesser(index + i, stop - 1));
        const Floats factor = splat(factors[(index - page) / kDepth]);
        for (int vector = 0; vector < vectors; ++vector) {
          float* to = output + vector * kLanes;
          store(to, Layout::accumulated(load<Floats>(to), Layout::values_at(entries, indices, vector), factor));
        }
      }
    }

    const Entries* entries_;
    const Query* queries_;
    decltype(&sum_lines<1>) sum_lines_;
    int count_, room_;
    int scored_begin_, scored_end_;  // The indices that `scores_` holds.
    size_t stride_;
    float *scaled_, *outputs_, *scores_;
    Softmax softmaxes_[kTileQueries];
  };

  static void attend(const Entries& entries, const Query* queries, int count, float factor, float cap, float* scratch,
                     size_t stride) {
    Tile tiles[parts_of(kQueries, kTileQueries)];
    const int tile_count = parts_of(count, kTileQueries);
    int first = queries[0].sight.first, length = 0;
    for (int tile = 0, q = 0; tile < tile_count; ++tile) {
      const int size = parts_of(count - q, tile_count - tile);
      tiles[tile].start(entries, queries + q, size, factor, scratch + q * stride, stride);
      first = lesser(first, tiles[tile].first);
      length = greater(length, tiles[tile].length);
      q += size;
    }
    const size_t page_bytes = Layout::page_bytes(entries);
    const size_t requests = tile_count * page_bytes / kBytes * kRequestsPerLine;
    for (int page = first / kPage * kPage; page < length; page += kPage) {
      Prefetcher ahead = Prefetcher::of({Layout::values_of(entries, page), page_bytes}, requests);
      for (int tile = 0; tile < tile_count; ++tile)
        if (tiles[tile].sees(page)) tiles[tile].score(page, ahead);
      const Ahead keys = page + kPage < length ? Ahead{Layout::keys_of(entries, page + kPage), page_bytes} : Ahead{};
      ahead = Prefetcher::of(keys, requests);
      for (int tile = 0; tile < tile_count; ++tile) {
        if (!tiles[tile].sees(page)) continue;
        tiles[tile].weigh(page, cap);
        tiles[tile].mix(page, ahead);
      }
    }
    for (int tile = 0; tile < tile_count; ++tile) tiles[tile].finish();
  }
};

}  // namespace
}  // namespace tidar
