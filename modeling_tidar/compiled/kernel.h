// What kernel.cpp needs of an instruction set: AVX-512 with BF16, AVX-512 without it, or AVX2.
// All three multiply pairs of bfloat16 values and sum in float32. Without BF16, the values are widened first.

#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int64_t kLanes = 16;
#else
constexpr int64_t kLanes = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename Vector>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

#ifdef __AVX512BF16__

constexpr int64_t kTile = 14;  // The most rows whose sums fit in the registers.
using Value = uint16_t;        // A factor that all lanes share.
using Pairs = __m512i;         // Two factors for each lane.

inline Pairs load_pairs(const void* from) { return _mm512_loadu_si512(from); }
inline const Value* as_values(const uint16_t* from, int64_t, Value*) { return from; }
inline Floats dot(Floats sum, const Value* pair, Pairs pairs) {
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(load<uint32_t>(pair)), (__m512bh)pairs);
}
inline __m512i narrow(Floats low, Floats high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

// Pairs up 16 values of `a`, from `start` on, with those of `b`.
inline Pairs zip(__m512i a, __m512i b, uint32_t start) {
  const Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutex2var_epi16(a, (__m512i)((lane + start) * 0x10001 + (32 << 16)), b);
}
inline std::array<Pairs, 2> load_zipped(const uint16_t* a, const uint16_t* b) {
  return {zip(load_pairs(a), load_pairs(b), 0), zip(load_pairs(a), load_pairs(b), 16)};
}
inline void store_zipped(Value* to, Floats a, Floats b) { _mm512_storeu_si512(to, zip(narrow(a, a), narrow(b, b), 0)); }

#else

constexpr int64_t kTile = kLanes == 16 ? 12 : 5;
using Value = float;
struct Pairs {
  Floats first, second;
};

inline Floats widen(const uint16_t* from) {
#ifdef __AVX512F__
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#else
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#endif
}
inline Pairs load_pairs(const void* from) {
  const Words words = load<Words>(from);
  return {(Floats)(words << 16), (Floats)(words & 0xffff0000)};
}
inline const Value* as_values(const uint16_t* from, int64_t count, Value* room) {
  for (int64_t i = 0; i < count; ++i) room[i] = __builtin_bit_cast(float, uint32_t{from[i]} << 16);
  return room;
}
inline Floats dot(Floats sum, const Value* pair, Pairs pairs) {
  return sum + pair[0] * pairs.first + pair[1] * pairs.second;
}
inline std::array<Halves, 2> narrow(Floats low, Floats high) {
  auto to_nearest_even = [](Words w) { return __builtin_convertvector((w + 0x7fff + (w >> 16 & 1)) >> 16, Halves); };
  return {to_nearest_even((Words)low), to_nearest_even((Words)high)};
}
inline std::array<Pairs, 2> load_zipped(const uint16_t* a, const uint16_t* b) {
  return {Pairs{widen(a), widen(b)}, Pairs{widen(a + kLanes), widen(b + kLanes)}};
}
inline void store_zipped(Value* to, Floats a, Floats b) {
  for (int lane = 0; lane < kLanes; ++lane) to[2 * lane] = a[lane], to[2 * lane + 1] = b[lane];
}

#endif

// Stores the first `count` values of two registers as bfloat16.
inline void store(uint16_t* to, Floats low, Floats high, int64_t count = 2 * kLanes) {
  const auto narrowed = narrow(low, high);
#ifdef __AVX512F__
  _mm512_mask_storeu_epi16(to, ~0u >> (32 - count), load<__m512i>(&narrowed));
#else
  std::memcpy(to, &narrowed, count == 16 ? 32 : 2 * count);
#endif
}

// Returns `yes` in the lanes where `flags[order[lane]]` is set, and `no` in the others. It reads `count` flags.
inline Floats choose(const bool* flags, int64_t count, __m128i order, Floats yes, Floats no) {
#ifdef __AVX512F__
  const __m128i by_lane = _mm_shuffle_epi8(_mm_maskz_loadu_epi8((1 << count) - 1, flags), order);
  return _mm512_mask_mov_ps(no, _mm_test_epi8_mask(by_lane, by_lane), yes);
#else
  uint64_t bytes = 0;
  for (int64_t i = 0; i < count; ++i) bytes |= uint64_t{flags[i]} << 8 * i;
  return (Words)_mm256_cvtepu8_epi32(_mm_shuffle_epi8(_mm_cvtsi64_si128(bytes), order)) != 0 ? yes : no;
#endif
}

// 2 to the power of x, for x <= 0, to about 1e-5.
inline Floats exp2(Floats x) {
  constexpr float kRounds = 0x1.8p23f;  // Adding it leaves the nearest whole number in the low bits.
  x = x < -100 ? -100 : x;
  const Floats rounded = x + kRounds, rest = x - (rounded - kRounds);
  Floats sum = Floats{} + 1.3333558e-3f;
  for (float term : {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f}) sum = sum * rest + term;
  return sum * (Floats)(((Words)rounded + 127) << 23);
}

}  // namespace
