// Converts single numbers to and from float16.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace tidar {

// The two formats' exponents are 112 apart. A subnormal float16 goes by its multiple of 2^-24, since the caller may
// have told the CPU to take subnormal floats for zero.
inline uint16_t f16_of(float value) {
  if (std::abs(value) < 0x1p-14f) return int(std::nearbyint(std::abs(value) * 0x1p24f)) | std::signbit(value) << 15;
  const uint32_t bits = std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112f);
  return std::min((bits + 0xfff + (bits >> 13 & 1)) >> 13, 0x7c00u) | std::signbit(value) << 15;
}

inline float float_of(uint16_t f16) {
  if (!(f16 & 0x7c00)) return (f16 & 0x3ff) * (f16 & 0x8000 ? -0x1p-24f : 0x1p-24f);
  return std::bit_cast<float>(uint32_t(f16 & 0x7fff) << 13 | uint32_t(f16 & 0x8000) << 16) * 0x1p112f;
}

}  // namespace tidar
