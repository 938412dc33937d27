// The products and the attention of a step of a few bfloat16 slots, for CPUs with AVX-512 BF16.
// With so few rows, the time goes into reading the weights: the kernels read them once, and ahead of their use.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <immintrin.h>
#include <omp.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

using at::Tensor;
using Pair = uint32_t;           // Two bfloat16 values: what vdpbf16ps multiplies in one lane.
constexpr int64_t kPanel = 32;   // Columns of a packed panel: two registers.
constexpr int64_t kTile = 14;    // The most rows whose sums fit in the registers.

inline __m512 dot(__m512 sum, __m512i a, __m512i b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
inline __m512i narrow(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }
inline __m512i broadcast(const void* pair) {
  Pair value;
  std::memcpy(&value, pair, sizeof value);
  return _mm512_set1_epi32(value);
}
inline const uint16_t* values(const Tensor& tensor) { return static_cast<const uint16_t*>(tensor.const_data_ptr()); }

struct Rows {
  const uint16_t* data;
  int64_t pairs;  // Pairs in a row, which is also the distance between rows.
};

// Writes M rows of [x, low] times one panel. Meanwhile it fetches `stride` bytes from `ahead` on for each pair.
template <int M>
void tile(Rows x, Rows low, const uint16_t* panel, const float* bias, uint16_t* out, int64_t width, __mmask32 columns,
          const char* ahead, int64_t stride) {
  __m512 left[M], right[M];
#pragma GCC unroll 16
  for (int m = 0; m < M; ++m) {
    left[m] = bias ? _mm512_loadu_ps(bias) : _mm512_setzero_ps();
    right[m] = bias ? _mm512_loadu_ps(bias + 16) : _mm512_setzero_ps();
  }
  for (Rows rows : {x, low}) {
    for (int64_t k = 0; k < rows.pairs; ++k, panel += 2 * kPanel, ahead += stride) {
      _mm_prefetch(ahead, _MM_HINT_T1);
      _mm_prefetch(ahead + stride / 2, _MM_HINT_T1);
      const __m512i a = _mm512_loadu_si512(panel), b = _mm512_loadu_si512(panel + kPanel);
#pragma GCC unroll 16
      for (int m = 0; m < M; ++m) {
        const __m512i pair = broadcast(rows.data + 2 * (m * rows.pairs + k));
        left[m] = dot(left[m], pair, a);
        right[m] = dot(right[m], pair, b);
      }
    }
  }
#pragma GCC unroll 16
  for (int m = 0; m < M; ++m) _mm512_mask_storeu_epi16(out + m * width, columns, narrow(left[m], right[m]));
}

template <size_t... M>
constexpr auto tiles_of(std::index_sequence<M...>) {
  return std::array{&tile<M + 1>...};
}

// Multiplies `count` rows by the panels `first` to `last` of a packed weight.
void product(Rows x, Rows low, int64_t count, const Tensor& weight, const float* bias, uint16_t* out, int64_t width,
             int64_t first, int64_t last) {
  constexpr auto kTiles = tiles_of(std::make_index_sequence<kTile>());
  const int64_t tiles = (count + kTile - 1) / kTile, size = weight.size(1) * 2 * kPanel;
  const uint16_t* packed = values(weight);
  for (int64_t p = first; p < last; ++p) {
    const __mmask32 columns = ~0u >> std::max<int64_t>(0, (p + 1) * kPanel - width);
    const uint16_t* panel = packed + p * size;
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t row = count * t / tiles, rows = count * (t + 1) / tiles - row;
      // Each tile fetches its share of the next panel, so that memory is never idle.
      const char* ahead = reinterpret_cast<const char*>(panel + size + size * t / tiles);
      kTiles[rows - 1]({x.data + 2 * row * x.pairs, x.pairs}, {low.data + 2 * row * low.pairs, low.pairs}, panel,
                       bias ? bias + p * kPanel : nullptr, out + row * width + p * kPanel, width, columns, ahead,
                       (128 + tiles - 1) / tiles);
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
    if (!low.empty()) {
      const int64_t stop = first_mask + (count - first_mask) * (thread + 1) / threads;
      for (int64_t row = first_mask + (count - first_mask) * thread / threads; row < stop;) {
        const int64_t end = std::find(masks + row, masks + stop, false) - masks;
        product({values(x) + 2 * row * pairs, pairs}, {}, end - row, *down, nullptr, &low[row * rank], rank, 0,
                down->size(0));
        row = std::find(masks + end, masks + stop, true) - masks;
      }
#pragma omp barrier
    }
    product({values(x), pairs}, {low.data(), low.empty() ? 0 : rank / 2}, count, weight, offsets,
            static_cast<uint16_t*>(output.data_ptr()), width, panels * thread / threads,
            panels * (thread + 1) / threads);
  }
  return output;
}

// 2 to the power of x, for x <= 0, to about 1e-5.
inline __m512 exp2(__m512 x) {
  x = _mm512_max_ps(x, _mm512_set1_ps(-100));
  const __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), rest = x - whole;
  __m512 sum = _mm512_set1_ps(1.3333558e-3f);
  for (float term : {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
    sum = _mm512_fmadd_ps(sum, rest, _mm512_set1_ps(term));
  return _mm512_scalef_ps(sum, whole);
}

// The indices that interleave 16 values of one register, from `start` on, with those of another.
inline __m512i interleaving(int start) {
  const __m512i lane = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  return _mm512_add_epi32(_mm512_mullo_epi32(lane, _mm512_set1_epi32(0x10001)),
                          _mm512_set1_epi32(start | (start + 32) << 16));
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
// store: (2 * layers, rows or more, shared heads, capacity, width). seen: (rows, 1, entries + slots, slots), of bool.
// Each lane of a register is one query, of 16 that share their keys. Returns (rows * slots, heads, width).
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& store, const Tensor& seen,
                 int64_t layer, double scale) {
  const int64_t heads = query.size(0), shared = key.size(0), width = query.size(2), group = heads / shared;
  const int64_t rows = seen.size(0), keys = seen.size(2), slots = seen.size(3), tiles = (slots * group + 15) / 16;
  for (const Tensor* part : {&query, &key, &value})
    TORCH_CHECK(part->scalar_type() == at::kBFloat16 && part->stride(2) == 1 && part->size(1) == rows * slots &&
                part->size(2) == width && width % 32 == 0, "expected bfloat16 heads of a multiple of 32 values");
  TORCH_CHECK(store.is_contiguous() && seen.is_contiguous(), "expected a contiguous cache and mask");
  TORCH_CHECK(keys == slots || (store.size(0) > 2 * layer + 1 && store.size(1) >= rows && store.size(2) == shared &&
                                store.size(3) >= keys - slots && store.size(4) == width), "cache does not fit");
  Tensor output = at::empty({rows * slots, heads, width}, query.options());
  const __m512i low_half = interleaving(0), high_half = interleaving(16);
#pragma omp parallel num_threads(at::get_num_threads())
  {
    std::vector<float> scores((keys + 8) * 16);
    std::vector<Pair> queries(width / 2 * 16), weights((keys + 2) / 2 * 16);
#pragma omp for schedule(static)
    for (int64_t task = 0; task < rows * shared * tiles; ++task) {
      const int64_t row = task / tiles / shared, head = task / tiles % shared, first = task % tiles * 16;
      const int64_t lanes = std::min<int64_t>(16, slots * group - first), first_slot = first / group;
      auto entries = [&](const Tensor& fresh, int64_t index) {
        return Entries{values(store) + index * store.stride(0) + row * store.stride(1) + head * store.stride(2),
                       values(fresh) + head * fresh.stride(0) + row * slots * fresh.stride(1),
                       keys - slots, keys, width, fresh.stride(1)};
      };
      const Entries all_keys = entries(key, 2 * layer), all_values = entries(value, 2 * layer + 1);
      alignas(16) uint8_t slot_of[16] = {};
      uint16_t* out[16];
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t slot = (first + lane) / group, own = head * group + (first + lane) % group;
        const uint16_t* source = values(query) + own * query.stride(0) + (row * slots + slot) * query.stride(1);
        for (int64_t k = 0; k < width / 2; ++k) std::memcpy(&queries[k * 16 + lane], source + 2 * k, sizeof(Pair));
        slot_of[lane] = slot - first_slot;
        out[lane] = static_cast<uint16_t*>(output.data_ptr()) + ((row * slots + slot) * heads + own) * width;
      }

      const bool* sees = seen.const_data_ptr<bool>() + row * keys * slots + first_slot;
      const __mmask16 present = 0xffff >> std::max<int64_t>(0, first_slot + 16 - slots);
      const __m512 hidden = _mm512_set1_ps(-1e30f), factor = _mm512_set1_ps(scale * 1.4426950408889634);
      __m512 top = hidden;
      for (int64_t start = 0; start < keys; start += 8) {
        __m512 even[8] = {}, odd[8] = {};
        const uint16_t* source[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          source[i] = all_keys[start + i];
          for (int64_t k = 0; k < width; k += 32) _mm_prefetch(all_values[start + i] + k, _MM_HINT_T1);
        }
        for (int64_t k = 0; k < width / 2; k += 2) {
          const __m512i a = _mm512_loadu_si512(&queries[k * 16]), b = _mm512_loadu_si512(&queries[k * 16 + 16]);
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) {
            even[i] = dot(even[i], a, broadcast(source[i] + 2 * k));
            odd[i] = dot(odd[i], b, broadcast(source[i] + 2 * k + 2));
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          const __m128i by_slot = _mm_maskz_loadu_epi8(start + i < keys ? present : 0, sees + (start + i) * slots);
          const __m128i by_lane = _mm_shuffle_epi8(by_slot, _mm_load_si128(reinterpret_cast<__m128i*>(slot_of)));
          const __m512 score = _mm512_mask_mul_ps(hidden, _mm_test_epi8_mask(by_lane, by_lane), even[i] + odd[i], factor);
          _mm512_storeu_ps(&scores[(start + i) * 16], score);
          top = _mm512_max_ps(top, score);
        }
      }

      __m512 total = _mm512_setzero_ps();
      auto weight_of = [&](int64_t i) {
        const __m512 score = _mm512_loadu_ps(&scores[i * 16]);
        return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(score, hidden, _CMP_NEQ_UQ), exp2(score - top));
      };
      for (int64_t i = 0; i < keys; i += 2) {
        const __m512 a = weight_of(i), b = weight_of(i + 1);
        total += a + b;
        _mm512_storeu_si512(&weights[i * 8], _mm512_permutex2var_epi16(narrow(a, a), low_half, narrow(b, b)));
      }
      const __m512 share = 1 / total;

      for (int64_t lane = 0; lane < lanes; lane += 8) {
        for (int64_t column = 0; column < width; column += 32) {
          __m512 left[8] = {}, right[8] = {};
          for (int64_t i = 0; i < keys; i += 2) {
            const __m512i a = _mm512_loadu_si512(all_values[i] + column);
            const __m512i b = _mm512_loadu_si512(all_values[i + 1] + column);
            const __m512i low = _mm512_permutex2var_epi16(a, low_half, b);
            const __m512i high = _mm512_permutex2var_epi16(a, high_half, b);
#pragma GCC unroll 8
            for (int m = 0; m < 8; ++m) {
              const __m512i pair = broadcast(&weights[i * 8 + lane + m]);
              left[m] = dot(left[m], pair, low);
              right[m] = dot(right[m], pair, high);
            }
          }
#pragma GCC unroll 8
          for (int m = 0; m < 8; ++m)
            if (lane + m < lanes)
              _mm512_storeu_si512(out[lane + m] + column, narrow(left[m] * share[lane + m], right[m] * share[lane + m]));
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
      "attention(Tensor query, Tensor key, Tensor value, Tensor store, Tensor seen, int layer, float scale) -> Tensor");
}

TORCH_LIBRARY_IMPL(tidar_native, CPU, library) {
  library.impl("linear", linear);
  library.impl("attention", attention);
}
