// The forms that weights come in.
#pragma once

#include <cstdint>

namespace tidar {

// Weights in `bf16` may have their inputs rounded to bfloat16 too. Those in `exact_bf16` are multiplied in float32.
//
// Quantized weights have unsigned levels, in groups of columns. A name ends in the bits of a level. A group's values
// come from its levels and its one or two numbers:
//
//   int8, int4                  `(level - middle) * number`, turned: see `kernels/int_tile.h`.
//   affine4, affine5, affine8   `level * first + second`.
//   split3, split6              `(level - middle) * number`, with one number for each half of the group.
//   mxfp4, nonlinear4           `table[level] * number`.
//
// `middle` is half the count of levels. The formats from `affine4` on hold GGUF's blocks, and are all called affine.
enum class Format {
  f32,
  f16,
  bf16,
  exact_bf16,
  int8,
  int4,
  affine4,
  affine5,
  affine8,
  split3,
  split6,
  mxfp4,
  nonlinear4
};
constexpr int kGroup = 64, kAffineGroup = 32;
constexpr bool is_quantized(Format format) { return format >= Format::int8; }
constexpr bool is_affine(Format format) { return format >= Format::affine4; }
constexpr bool is_split(Format format) { return format == Format::split3 || format == Format::split6; }
constexpr bool has_table(Format format) { return format == Format::mxfp4 || format == Format::nonlinear4; }

// Twice the 4-bit floats, and the values of IQ4_NL.
inline constexpr int8_t kMxfp4Table[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
inline constexpr int8_t kNonlinear4Table[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr const int8_t* table_of(Format format) { return format == Format::mxfp4 ? kMxfp4Table : kNonlinear4Table; }

// What a group of a quantized format holds.
struct GroupShape {
  int columns, bits, numbers;
  bool is_bf16;  // Otherwise its numbers are in float16.

  constexpr int words() const { return columns * bits / 32; }
};

constexpr GroupShape group_shape(Format format) {
  switch (format) {
    case Format::int8: return {kGroup, 8, 1, true};
    case Format::int4: return {kGroup, 4, 1, true};
    case Format::affine4: return {kAffineGroup, 4, 2, false};
    case Format::affine5: return {kAffineGroup, 5, 2, false};
    case Format::affine8: return {kAffineGroup, 8, 2, false};
    case Format::split3: return {kAffineGroup, 3, 2, false};
    case Format::split6: return {kAffineGroup, 6, 2, false};
    case Format::mxfp4: return {kAffineGroup, 4, 1, true};  // float16 lacks the range of its scales.
    case Format::nonlinear4: return {kAffineGroup, 4, 1, false};
    default: return {};
  }
}

// A group's levels lie in words of four bytes. A quad is four neighbouring columns, and its first has the first byte of
// each word, its second the second, and so on. Within those bytes the quads follow each other, from the lowest bit of
// the first word on. So a quad may start in one word and end in the next.
struct QuadPlace {
  int word, shift;
  // The bits of the four levels that lie in `word`, and those that lie at the bottom of the next.
  uint32_t mask, next_mask;
};

constexpr uint32_t kEachByte = 0x01010101;

[[gnu::always_inline]] constexpr QuadPlace place_of_quad(int quad, int bits) {
  const int shift = quad * bits % 8;
  const uint32_t all = (1 << bits) - 1, here = all & 0xff >> shift;
  return {quad * bits / 8, shift, here * kEachByte, (all - here) * kEachByte};
}

}  // namespace tidar
