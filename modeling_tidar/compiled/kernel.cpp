// The products and the attention of a step of a few bfloat16 slots, for x86-64 CPUs.
// With so few rows, the time goes into reading the weights: the kernels read them once, and ahead of their use.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <omp.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "kernel.h"

namespace {

using at::Tensor;
constexpr int64_t kPanel = 32;           // Columns of a packed panel.
constexpr int64_t kStrip = 2 * kLanes;   // Columns that are summed at once: two registers.
constexpr int64_t kBlock = kLanes / 2;   // Keys, or queries, whose sums attention keeps in the registers.

inline const uint16_t* values(const Tensor& tensor) { return static_cast<const uint16_t*>(tensor.const_data_ptr()); }

struct Rows {
  const Value* data;
  int64_t pairs;  // Pairs in a row, which is also the distance between rows.
  Rows from(int64_t row) const { return {data + 2 * row * pairs, pairs}; }
};

// Writes M rows of [x, low] times one strip. Meanwhile it fetches `stride` bytes from `ahead` on for each pair.
template <int M>
void tile(Rows x, Rows low, const uint16_t* strip, const float* bias, uint16_t* out, int64_t width, int64_t columns,
          const char* ahead, int64_t stride) {
  Floats left[M], right[M];
#pragma GCC unroll 16
  for (int m = 0; m < M; ++m) {
    left[m] = bias ? load<Floats>(bias) : Floats{};
    right[m] = bias ? load<Floats>(bias + kLanes) : Floats{};
  }
  for (Rows rows : {x, low}) {
    for (int64_t k = 0; k < rows.pairs; ++k, strip += 2 * kPanel, ahead += stride) {
      _mm_prefetch(ahead, _MM_HINT_T1);
      _mm_prefetch(ahead + stride / 2, _MM_HINT_T1);
      const Pairs a = load_pairs(strip), b = load_pairs(strip + kStrip);
#pragma GCC unroll 16
      for (int m = 0; m < M; ++m) {
        const Value* pair = rows.data + 2 * (m * rows.pairs + k);
        left[m] = dot(left[m], pair, a);
        right[m] = dot(right[m], pair, b);
      }
    }
  }
#pragma GCC unroll 16
  for (int m = 0; m < M; ++m) store(out + m * width, left[m], right[m], columns);
}

template <size_t... M>
constexpr auto tiles_of(std::index_sequence<M...>) {
  return std::array{&tile<M + 1>...};
}

// Multiplies `count` rows by the panels `first` to `last` of a packed weight.
void product(Rows x, Rows low, int64_t count, const Tensor& weight, const float* bias, uint16_t* out, int64_t width,
             int64_t first, int64_t last) {
  constexpr auto kTiles = tiles_of(std::make_index_sequence<kTile>());
  const int64_t tiles = (count + kTile - 1) / kTile, passes = tiles * (kPanel / kStrip);
  const int64_t size = weight.size(1) * 2 * kPanel;
  const uint16_t* packed = values(weight);
  for (int64_t column = first * kPanel; column < std::min(last * kPanel, width); column += kStrip) {
    const uint16_t* panel = packed + column / kPanel * size;
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t row = count * t / tiles, rows = count * (t + 1) / tiles - row;
      // Each pass over a panel fetches its share of the next one, so that memory is never idle.
      const int64_t pass = column % kPanel / kStrip * tiles + t;
      const char* ahead = reinterpret_cast<const char*>(panel + size + size * pass / passes);
      kTiles[rows - 1](x.from(row), low.from(row), panel + 2 * (column % kPanel), bias ? bias + column : nullptr,
                       out + row * width + column, width, std::min(kStrip, width - column), ahead,
                       (128 + passes - 1) / passes);
    }
  }
}

// input: (..., inputs). weight: packed [W, up]. down: packed. Rows with is_mask get x W + (x down) up, others x W.
Tensor linear(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
              const std::optional<Tensor>& down, const std::optional<Tensor>& is_mask, int64_t width) {
  TORCH_CHECK(input.size(-1) && input.scalar_type() == at::kBFloat16, "expected rows of bfloat16");
  const Tensor x = input.size(-1) % 2 ? at::constant_pad_nd(input, {0, 1}) : input.contiguous();
  const int64_t count = x.numel() / x.size(-1), pairs = x.size(-1) / 2, panels = weight.size(0);
  const int64_t rank = down ? down->size(0) * kPanel : 0;
  TORCH_CHECK(weight.size(1) == pairs + rank / 2 && panels == (width + kPanel - 1) / kPanel, "weight does not fit");
  TORCH_CHECK(!down || (is_mask && is_mask->numel() == count), "expected is_mask for each row");
  std::vector<int64_t> shape = x.sizes().vec();
  shape.back() = width;
  Tensor output = at::empty(shape, x.options());
  const bool* masks = down ? is_mask->const_data_ptr<bool>() : nullptr;
  const int64_t first_mask = masks ? std::find(masks, masks + count, true) - masks : count;
  std::vector<uint16_t> low(first_mask < count ? count * rank : 0);
  const float* offsets = bias ? bias->const_data_ptr<float>() : nullptr;
#pragma omp parallel num_threads(at::get_num_threads())
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const auto room = std::make_unique_for_overwrite<Value[]>(x.numel() + low.size());
    const Rows rows = {as_values(values(x), x.numel(), room.get()), pairs};
    if (!low.empty()) {
      const int64_t stop = first_mask + (count - first_mask) * (thread + 1) / threads;
      for (int64_t row = first_mask + (count - first_mask) * thread / threads; row < stop;) {
        const int64_t end = std::find(masks + row, masks + stop, false) - masks;
        product(rows.from(row), {}, end - row, *down, nullptr, &low[row * rank], rank, 0, down->size(0));
        row = std::find(masks + end, masks + stop, true) - masks;
      }
#pragma omp barrier
    }
    const Rows low_rows = {as_values(low.data(), low.size(), room.get() + x.numel()), low.empty() ? 0 : rank / 2};
    product(rows, low_rows, count, weight, offsets, static_cast<uint16_t*>(output.data_ptr()), width,
            panels * thread / threads, panels * (thread + 1) / threads);
  }
  return output;
}

// The keys, or the values, of one head and row: those in the cache, then those of the step.
struct Entries {
  const uint16_t *cached, *fresh;
  int64_t in_cache, count, width, fresh_stride;
  const uint16_t* operator[](int64_t i) const {
    i = std::min(i, count - 1);
    return i < in_cache ? cached + i * width : fresh + (i - in_cache) * fresh_stride;
  }
};

// query: (heads, rows * slots, width). key, value: (shared heads, rows * slots, width).
// cache: (2 * layers, rows or more, shared heads, capacity, width). seen: (rows, 1, entries + slots, slots), of bool.
// Each lane of a register is one query, and all share their keys. Returns (rows * slots, heads, width).
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& cache, const Tensor& seen,
                 int64_t layer, double scale) {
  const int64_t heads = query.size(0), shared = key.size(0), width = query.size(2), group = heads / shared;
  const int64_t rows = seen.size(0), keys = seen.size(2), slots = seen.size(3);
  const int64_t tiles = (slots * group + kLanes - 1) / kLanes;
  for (const Tensor* part : {&query, &key, &value})
    TORCH_CHECK(part->scalar_type() == at::kBFloat16 && part->stride(2) == 1 && part->size(1) == rows * slots &&
                part->size(2) == width && width % 32 == 0, "expected bfloat16 heads of a multiple of 32 values");
  TORCH_CHECK(cache.is_contiguous() && seen.is_contiguous(), "expected a contiguous cache and mask");
  TORCH_CHECK(keys == slots || (cache.size(0) > 2 * layer + 1 && cache.size(1) >= rows && cache.size(2) == shared &&
                                cache.size(3) >= keys - slots && cache.size(4) == width), "cache does not fit");
  Tensor output = at::empty({rows * slots, heads, width}, query.options());
#pragma omp parallel num_threads(at::get_num_threads())
  {
    std::vector<float> scores((keys + kBlock) * kLanes);
    std::vector<uint32_t> queries(width / 2 * kLanes);
    std::vector<Value> weights((keys + 1) * kLanes), room(kBlock * width);
#pragma omp for schedule(static)
    for (int64_t task = 0; task < rows * shared * tiles; ++task) {
      const int64_t row = task / tiles / shared, head = task / tiles % shared, first = task % tiles * kLanes;
      const int64_t lanes = std::min(kLanes, slots * group - first), first_slot = first / group;
      auto entries = [&](const Tensor& fresh, int64_t index) {
        return Entries{values(cache) + index * cache.stride(0) + row * cache.stride(1) + head * cache.stride(2),
                       values(fresh) + head * fresh.stride(0) + row * slots * fresh.stride(1),
                       keys - slots, keys, width, fresh.stride(1)};
      };
      const Entries all_keys = entries(key, 2 * layer), all_values = entries(value, 2 * layer + 1);
      uint8_t slot_of[16] = {};
      uint16_t* out[kLanes];
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t slot = (first + lane) / group, own = head * group + (first + lane) % group;
        const uint16_t* source = values(query) + own * query.stride(0) + (row * slots + slot) * query.stride(1);
        for (int64_t k = 0; k < width / 2; ++k) queries[k * kLanes + lane] = load<uint32_t>(source + 2 * k);
        slot_of[lane] = slot - first_slot;
        out[lane] = static_cast<uint16_t*>(output.data_ptr()) + ((row * slots + slot) * heads + own) * width;
      }

      const bool* sees = seen.const_data_ptr<bool>() + row * keys * slots + first_slot;
      const int64_t own_slots = slot_of[lanes - 1] + 1;
      const Floats hidden = Floats{} - 1e30f;
      const float factor = scale * 1.4426950408889634;
      Floats top = hidden;
      for (int64_t start = 0; start < keys; start += kBlock) {
        Floats even[kBlock] = {}, odd[kBlock] = {};
        const Value* source[kBlock];
#pragma GCC unroll 8
        for (int i = 0; i < kBlock; ++i) {
          source[i] = as_values(all_keys[start + i], width, &room[i * width]);
          for (int64_t k = 0; k < width; k += 32) _mm_prefetch(all_values[start + i] + k, _MM_HINT_T1);
        }
        for (int64_t k = 0; k < width / 2; k += 2) {
          const Pairs a = load_pairs(&queries[k * kLanes]), b = load_pairs(&queries[(k + 1) * kLanes]);
#pragma GCC unroll 8
          for (int i = 0; i < kBlock; ++i) {
            even[i] = dot(even[i], source[i] + 2 * k, a);
            odd[i] = dot(odd[i], source[i] + 2 * k + 2, b);
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kBlock; ++i) {
          const Floats score = choose(sees + (start + i) * slots, start + i < keys ? own_slots : 0,
                                      load<__m128i>(slot_of), (even[i] + odd[i]) * factor, hidden);
          std::memcpy(&scores[(start + i) * kLanes], &score, sizeof score);
          top = top > score ? top : score;
        }
      }

      Floats total = {};
      auto weight_of = [&](int64_t i) {
        const Floats score = load<Floats>(&scores[i * kLanes]);
        return score != hidden ? exp2(score - top) : 0;
      };
      for (int64_t i = 0; i < keys; i += 2) {
        const Floats a = weight_of(i), b = weight_of(i + 1);
        total += a + b;
        store_zipped(&weights[i * kLanes], a, b);
      }
      const Floats share = 1 / total;

      for (int64_t lane = 0; lane < lanes; lane += kBlock) {
        for (int64_t column = 0; column < width; column += kStrip) {
          Floats left[kBlock] = {}, right[kBlock] = {};
          for (int64_t i = 0; i < keys; i += 2) {
            const auto [low, high] = load_zipped(all_values[i] + column, all_values[i + 1] + column);
#pragma GCC unroll 8
            for (int m = 0; m < kBlock; ++m) {
              const Value* pair = &weights[i * kLanes + 2 * (lane + m)];
              left[m] = dot(left[m], pair, low);
              right[m] = dot(right[m], pair, high);
            }
          }
#pragma GCC unroll 8
          for (int m = 0; m < kBlock; ++m)
            if (lane + m < lanes) store(out[lane + m] + column, left[m] * share[lane + m], right[m] * share[lane + m]);
        }
      }
    }
  }
  return output;
}

}  // namespace

TORCH_LIBRARY(tidar_native, library) {
  library.def("linear(Tensor input, Tensor weight, Tensor? bias, Tensor? down, Tensor? is_mask, int width) -> Tensor");
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor cache, Tensor seen, int layer, float scale) -> Tensor");
}

TORCH_LIBRARY_IMPL(tidar_native, CPU, library) {
  library.impl("linear", linear);
  library.impl("attention", attention);
}
