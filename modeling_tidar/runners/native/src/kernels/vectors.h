// Vectors of the width of one instruction set, and the operations on them that need no particular instruction.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../kernels.h"

#define TIDAR_INLINE [[gnu::always_inline]] inline
#define TIDAR_UNROLLED _Pragma("GCC unroll 16")
#define TIDAR_UNROLLED_BY_4 _Pragma("GCC unroll 4")

namespace tidar {
namespace {

#if defined(TIDAR_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(TIDAR_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Integers = int32_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
// 16 bytes. A vector is one, two or four pieces.
using Piece = float __attribute__((vector_size(16)));

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int parts_of(int count, int size) { return (count + size - 1) / size; }
// How many numbers lie in a row of floating-point `weights`.
constexpr int stride_of(const Weights& weights) { return parts_of(weights.columns, 8) * 8; }

template <class Value>
TIDAR_INLINE Value load(const void* from) {
  Value value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
TIDAR_INLINE void store(void* to, Value value) {
  memcpy(to, &value, sizeof value);
}

// Loads up to a vector of floats. The other lanes are zero.
TIDAR_INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats values{};
  if (count > 0) memcpy(&values, from, count * sizeof(float));
  return values;
}

// Stores the first `count` floats of `values`, or all of them.
template <class Vector>
TIDAR_INLINE void store_some(float* to, Vector values, int count, bool adds = false) {
  if (count >= int(sizeof values / sizeof(float))) return store(to, adds ? load<Vector>(to) + values : values);
  for (int lane = 0; lane < count; ++lane) to[lane] = adds ? to[lane] + values[lane] : values[lane];
}

TIDAR_INLINE Floats splat(float value) { return value - Floats{}; }
TIDAR_INLINE Words splat_word(uint32_t value) { return value + Words{}; }

// Returns the vector whose lane `i` is lane `source(i)` of `a` and `b`, side by side.
template <class Source, int... lane>
TIDAR_INLINE Floats shuffled(Floats a, Floats b, Source, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source{}(lane)...);
#else
  return __builtin_shuffle(a, b, Integers{Source{}(lane)...});
#endif
}

template <class Source>
TIDAR_INLINE Floats shuffled(Floats a, Floats b, Source source) {
  return shuffled(a, b, source, std::make_integer_sequence<int, kLanes>{});
}

// Returns `values` with each lane `i` in the place of lane `i ^ distance`.
template <int distance>
TIDAR_INLINE Floats swapped(Floats values) {
  return shuffled(values, values, [](int lane) { return lane ^ distance; });
}

// Transposes `kLanes` lines of as many words.
TIDAR_INLINE void transpose(Floats* lines) {
  constexpr int kHalf = kLanes / 2;
  TIDAR_UNROLLED
  for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
    TIDAR_UNROLLED
    for (int i = 0; i < kHalf; ++i) {
      const Floats a = lines[i], b = lines[i + kHalf];
      mixed[2 * i] = shuffled(a, b, [](int lane) { return lane / 2 + lane % 2 * kLanes; });
      mixed[2 * i + 1] = shuffled(a, b, [](int lane) { return lane / 2 + lane % 2 * kLanes + kLanes / 2; });
    }
    TIDAR_UNROLLED
    for (int i = 0; i < kLanes; ++i) lines[i] = mixed[i];
  }
}

// Where a lane is NaN, these two keep that of `a`.
TIDAR_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
TIDAR_INLINE Floats smaller(Floats a, Floats b) { return b < a ? b : a; }
TIDAR_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7fffffff); }

template <int distance = kLanes / 2>
TIDAR_INLINE float sum_of(Floats values) {
  if constexpr (distance == 0)
    return values[0];
  else
    return sum_of<distance / 2>(values + swapped<distance>(values));
}

template <int distance = kLanes / 2>
TIDAR_INLINE float largest_of(Floats values) {
  if constexpr (distance == 0)
    return values[0];
  else
    return largest_of<distance / 2>(larger(values, swapped<distance>(values)));
}

// Adding this to a small float leaves the nearest integer in its lowest bits.
constexpr float kRounder = 0x1.8p23f;
TIDAR_INLINE Floats rounded(Floats values) { return values + kRounder - kRounder; }
TIDAR_INLINE Words as_integers(Floats values) { return Words(values + kRounder) - Words(splat(kRounder)); }

// A word holds two bfloat16 numbers: the one with the even index in its lower half.
TIDAR_INLINE Floats even_of(Words pairs) { return Floats(pairs << 16); }
TIDAR_INLINE Floats odd_of(Words pairs) { return Floats(pairs & 0xffff0000); }

// Returns the nearest bfloat16 numbers, as floats.
TIDAR_INLINE Floats nearest_bf16(Floats values) {
  const Words bits = Words(values);
  return odd_of(values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000);
}

TIDAR_INLINE Words bf16_pairs(Floats even, Floats odd) {
  return Words(nearest_bf16(even)) >> 16 | Words(nearest_bf16(odd));
}

// Calls `use.operator()<count>()`, for a `count` from 1 to `most` that is not known until the program runs.
template <int most, class Use>
TIDAR_INLINE void with_constant(int count, Use use) {
  if (count == most)
    use.template operator()<most>();
  else if constexpr (most > 1)
    with_constant<most - 1>(count, use);
}

// Asks for memory ahead of its use, at an even pace, so that reading it and computing overlap.
struct Prefetcher {
  uintptr_t address, step;

  // Spreads as much of `ahead` as can be over `requests` calls of `next`.
  TIDAR_INLINE static Prefetcher of(const Ahead& ahead, size_t requests) {
    const size_t step = size_t(float(ahead.bytes) / float(requests) + 0.9f);
    // Asking for an address that is not mapped is slow.
    return {uintptr_t(ahead.data ? ahead.data : reinterpret_cast<const char*>(&ahead)), step < 64 ? step : 64};
  }

  // What is needed soon goes into the first cache, and otherwise into the second.
  template <bool is_soon = false>
  TIDAR_INLINE void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, is_soon ? 3 : 2);
    address += step;
  }
};

// A `Prefetcher` that takes turns among `count` equal parts of the memory.
template <int count>
struct Turns {
  Prefetcher first;
  size_t distance, turn = 0;

  Turns(const Ahead& ahead, size_t requests) : first(Prefetcher::of(ahead, requests)), distance(ahead.bytes / count) {
    first.step -= (count - 1) * distance;
  }

  TIDAR_INLINE void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(first.address), 0, 2);
    first.address += ++turn % count ? distance : first.step;
  }
};

}  // namespace
}  // namespace tidar
