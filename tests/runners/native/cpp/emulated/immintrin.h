// The AVX-512 and AMX intrinsics that the kernels use, in plain C++, as Intel's manual defines them.
//
// It takes the place of the compiler's header, so the kernels' own source runs on a CPU without those instructions.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

using __m128 = float __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512 = float __attribute__((vector_size(64)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));
using __mmask16 = uint16_t;

template <class Element>
Element element(const void* from, int index) {
  Element value;
  memcpy(&value, static_cast<const char*>(from) + index * sizeof value, sizeof value);
  return value;
}

// Returns the vector whose elements are `make(index)`.
template <class Vector, class Element, class Make>
[[gnu::noinline]] Vector each_element(Make make) {
  Element elements[sizeof(Vector) / sizeof(Element)];
  for (unsigned i = 0; i < sizeof elements / sizeof(Element); ++i) elements[i] = Element(make(i));
  return element<Vector>(elements, 0);
}

inline float bf16_at(const void* from, int index) {
  const uint32_t bits = uint32_t(element<uint16_t>(from, index)) << 16;
  return element<float>(&bits, 0);
}

inline __m256i _mm256_set1_epi64x(long long value) { return __m256i{value, value, value, value}; }

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return each_element<__m512, float>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline __m512 _mm512_maskz_broadcast_f32x4(__mmask16 mask, __m128 a) {
  return each_element<__m512, float>([&](int i) { return mask >> i & 1 ? a[i % 4] : 0; });
}

inline __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i a) {
  return each_element<__m512, float>([&](int i) {
    const int bits = mask >> i & 1 ? element<uint16_t>(&a, i) : 0, exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float special = fraction ? __builtin_nanf("") : __builtin_inff();
    const float size = exponent ? __builtin_ldexpf(1024 + fraction, exponent - 25) : __builtin_ldexpf(fraction, -24);
    return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : size);
  });
}

inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  return each_element<__m512i, uint8_t>([&](int i) {
    const int index = element<uint8_t>(&b, i);
    return index & 0x80 ? 0 : element<uint8_t>(&a, i / 16 * 16 + index % 16);
  });
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return uint32_t(element<int16_t>(&a, i) * element<int16_t>(&b, i)); };
  return each_element<__m512i, uint32_t>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}

inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return element<uint8_t>(&a, i) * element<int8_t>(&b, i); };
  return each_element<__m512i, int16_t>([&](int i) {
    const int sum = product(2 * i) + product(2 * i + 1);
    return sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  });
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  return each_element<__m512i, uint32_t>([&](int i) {
    uint32_t sum = element<uint32_t>(&sums, i);
    for (int byte = 4 * i; byte < 4 * i + 4; ++byte) sum += element<uint8_t>(&a, byte) * element<int8_t>(&b, byte);
    return sum;
  });
}

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto product = [&](int i) { return bf16_at(&a, i) * bf16_at(&b, i); };
  return each_element<__m512, float>([&](int i) { return sums[i] + product(2 * i + 1) + product(2 * i); });
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  return each_element<__m512bh, uint16_t>([&](int i) {
    const uint32_t bits = element<uint32_t>(i < 16 ? &lower : &upper, i % 16), size = bits & 0x7fffffff;
    if (size < 0x800000) return (bits - size) >> 16;
    return (size > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

inline void _mm512_mask_storeu_epi16(void* to, uint32_t mask, __m512i a) {
  for (int i = 0; i < 32; ++i)
    if (mask >> i & 1) memcpy(static_cast<char*>(to) + 2 * i, reinterpret_cast<const char*>(&a) + 2 * i, 2);
}

// Where the hardware would fault, these abort. Only tiles of the full size are emulated.
struct Tiles {
  char config[64];
  char data[8][16][64];
};
[[maybe_unused]] thread_local Tiles tiles;

inline auto& tile_at(int index) {
  if (!tiles.config[0]) abort();
  return tiles.data[index];
}

inline void _tile_loadconfig(const void* config) {
  for (int byte = 0; byte < 64; ++byte) {
    const bool is_width = byte >= 16 && byte < 32 && byte % 2 == 0, is_height = byte >= 48 && byte < 56;
    if (element<uint8_t>(config, byte) != (byte == 0 ? 1 : is_width ? 64 : is_height ? 16 : 0)) abort();
  }
  tiles = {};
  memcpy(tiles.config, config, 64);
}

inline void _tile_storeconfig(void* config) { memcpy(config, tiles.config, 64); }
inline void _tile_zero(int tile) { memset(tile_at(tile), 0, 1024); }

inline void _tile_loadd(int tile, const void* from, long stride) {
  for (int row = 0; row < 16; ++row) memcpy(tile_at(tile)[row], static_cast<const char*>(from) + row * stride, 64);
}

inline void _tile_stream_loadd(int tile, const void* from, long stride) { _tile_loadd(tile, from, stride); }

inline void _tile_stored(int tile, void* to, long stride) {
  for (int row = 0; row < 16; ++row) memcpy(static_cast<char*>(to) + row * stride, tile_at(tile)[row], 64);
}

inline void _tile_dpbf16ps(int sums, int a, int b) {
  if (sums == a || sums == b || a == b) abort();
  auto &to = tile_at(sums), &left = tile_at(a), &right = tile_at(b);
  for (int m = 0; m < 16; ++m)
    for (int n = 0; n < 16; ++n) {
      float sum = element<float>(to[m], n);
      for (int k = 0; k < 32; ++k) sum += bf16_at(left[m], k) * bf16_at(right[k / 2], 2 * n + k % 2);
      memcpy(to[m] + 4 * n, &sum, 4);
    }
}

inline void _tile_dpbsud(int sums, int a, int b) {
  if (sums == a || sums == b || a == b) abort();
  auto &to = tile_at(sums), &left = tile_at(a), &right = tile_at(b);
  for (int m = 0; m < 16; ++m)
    for (int n = 0; n < 16; ++n) {
      uint32_t sum = element<uint32_t>(to[m], n);
      for (int k = 0; k < 64; ++k) sum += int8_t(left[m][k]) * uint8_t(right[k / 4][4 * n + k % 4]);
      memcpy(to[m] + 4 * n, &sum, 4);
    }
}

}  // namespace
