// The few operations for which each instruction set has an instruction of its own.
#pragma once

#include "vectors.h"

#if defined(TIDAR_AVX512) || defined(TIDAR_AVX2)
#include <immintrin.h>
#elif defined(TIDAR_NEON)
#include <arm_neon.h>
#endif

namespace tidar {
namespace {

// fused(a, b, c)       a * b + c. The compiler fuses nothing by itself, since it would not do so everywhere alike.
// repeated(from)       16 bytes, in each piece of a vector.
// repeated_f16(from)   Four float16 numbers, as floats, in each piece.
// load_f16(from)       A float16 number for each lane, as floats.
// look_up(t, i)        For each byte of `i`, which is below 16, the byte with that index in its piece of `t`.
// dot_bytes(s, w, x)   Adds to each word of `s` the four products of its bytes in `w` and its signed bytes in `x`.
// sum_of_halves(h)     For each word, the sum of its two signed halves.
// dot_pairs(w, x)      For each half, the sum of the two products of its bytes in `w` and its signed bytes in `x`.
// dot_bf16(s, w, x)    Adds to each lane of `s` the two products of its bfloat16 numbers.

#if defined(TIDAR_AVX512)

// GCC 12 warns that the forms without a mask read an undefined vector.
constexpr __mmask16 kAll = 0xffff;

TIDAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TIDAR_INLINE Floats repeated(const char* from) { return _mm512_maskz_broadcast_f32x4(kAll, load<Piece>(from)); }
TIDAR_INLINE Floats repeated_f16(const char* from) {
  return _mm512_maskz_cvtph_ps(kAll, _mm256_set1_epi64x(load<long long>(from)));
}
TIDAR_INLINE Floats load_f16(const char* from) { return _mm512_maskz_cvtph_ps(kAll, load<__m256i>(from)); }
TIDAR_INLINE Words look_up(Words t, Words i) { return Words(_mm512_shuffle_epi8(__m512i(t), __m512i(i))); }
TIDAR_INLINE Words sum_of_halves(Halves h) { return Words(_mm512_madd_epi16(__m512i(h), __m512i(Halves{} + 1))); }
TIDAR_INLINE Halves dot_pairs(Words w, Words x) { return Halves(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
#ifdef TIDAR_VNNI
#define TIDAR_DOT_BYTES
TIDAR_INLINE Words dot_bytes(Words sums, Words w, Words x) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}
#endif
#ifdef TIDAR_BF16
TIDAR_INLINE Floats dot_bf16(Floats sums, Floats w, Floats x) {
  return _mm512_dpbf16_ps(sums, __m512bh(w), __m512bh(x));
}
// Returns the nearest bfloat16 numbers to those of `a` and then `b`, in their order.
TIDAR_INLINE Words narrowed(Floats a, Floats b) { return Words(_mm512_cvtne2ps_pbh(b, a)); }
// These two take the bfloat16 numbers in one `half` of each word. Another thread may be writing the other halves.
TIDAR_INLINE Floats load_halves(const char* from, int half) { return odd_of(load<Words>(from) << (half ? 0 : 16)); }
TIDAR_INLINE void store_halves(char* to, int half, Floats values) {
  _mm512_mask_storeu_epi16(to, 0x55555555u << half, __m512i(Words(values) >> (half ? 0 : 16)));
}
#endif

#elif defined(TIDAR_AVX2)

TIDAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TIDAR_INLINE Floats repeated(const char* from) { return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)); }
TIDAR_INLINE Floats repeated_f16(const char* from) { return _mm256_cvtph_ps(_mm_set1_epi64x(load<long long>(from))); }
TIDAR_INLINE Floats load_f16(const char* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TIDAR_INLINE Words look_up(Words t, Words i) { return Words(_mm256_shuffle_epi8(__m256i(t), __m256i(i))); }
TIDAR_INLINE Words sum_of_halves(Halves h) { return Words(_mm256_madd_epi16(__m256i(h), __m256i(Halves{} + 1))); }
TIDAR_INLINE Halves dot_pairs(Words w, Words x) { return Halves(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }

#elif defined(TIDAR_NEON)

#define TIDAR_DOT_BYTES
TIDAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TIDAR_INLINE Floats repeated(const char* from) { return load<Floats>(from); }
TIDAR_INLINE Floats repeated_f16(const char* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TIDAR_INLINE Words look_up(Words t, Words i) { return Words(vqtbl1q_u8(uint8x16_t(t), uint8x16_t(i))); }
// Here the bytes of `w` are signed too.
TIDAR_INLINE Words dot_bytes(Words sums, Words w, Words x) {
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(w), int8x16_t(x)));
}

#else

#define TIDAR_DOT_BYTES
TIDAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
TIDAR_INLINE Floats repeated(const char* from) { return load<Floats>(from); }
TIDAR_INLINE Floats repeated_f16(const char* from) {
  using Four = uint16_t __attribute__((vector_size(8)));
  const Words bits = __builtin_convertvector(load<Four>(from), Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + (size >= 0x7c00 ? splat_word(224 << 23) : splat_word(112 << 23));
  const Words tiny = Words(__builtin_convertvector(Integers(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
}
[[gnu::noinline]] inline Words look_up(Words t, Words i) {
  Bytes found{};
  for (int at = 0; at < kVectorBytes; ++at) found[at] = Bytes(t)[Bytes(i)[at]];
  return Words(found);
}
TIDAR_INLINE Words dot_bytes(Words sums, Words w, Words x) {
  using Signed = int16_t __attribute__((vector_size(kVectorBytes)));
  const Signed even = Signed(Halves(w) & 0xff) * (Signed(Halves(x) << 8) >> 8);
  const Signed odd = Signed(Halves(w) >> 8) * (Signed(x) >> 8);
  const auto both_halves = [](Signed pairs) { return (Integers(Words(pairs) << 16) >> 16) + (Integers(pairs) >> 16); };
  return sums + Words(both_halves(even) + both_halves(odd));
}

#endif

#if !defined(TIDAR_AVX512) && !defined(TIDAR_AVX2)
TIDAR_INLINE Floats load_f16(const char* from) { return repeated_f16(from); }
#endif

// Returns a word in each lane. AMD's CPUs do that for floats while loading, and for integers in a further operation.
TIDAR_INLINE Words repeated_word(const void* from) {
#ifdef TIDAR_AVX2
  return Words(_mm256_set1_ps(load<float>(from)));
#else
  return splat_word(load<uint32_t>(from));
#endif
}

// Has a sum computed here and now. Left alone, the compiler reorders a tile's sums, and runs out of registers.
template <class Vector>
TIDAR_INLINE Vector in_register(Vector sums) {
#if defined(__AVX512F__) || (defined(__AVX2__) && !defined(TIDAR_AVX512))
  asm volatile("" : "+v"(sums));
#endif
  return sums;
}

// Has what lies at `address` loaded again, in place of being kept in a register.
template <class Value>
TIDAR_INLINE const Value* afresh(const Value* address) {
  asm volatile("" : "+r"(address));
  return address;
}

}  // namespace
}  // namespace tidar
