#include "panels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "checks.h"

namespace tidar {

// The two formats' exponents are 112 apart. A subnormal float16 goes by its multiple of 2^-24, since the caller may
// have told the CPU to take subnormal floats for zero.
uint16_t f16_of(float value) {
  if (std::abs(value) < 0x1p-14f) return int(std::nearbyint(std::abs(value) * 0x1p24f)) | std::signbit(value) << 15;
  const uint32_t bits = std::bit_cast<uint32_t>(std::abs(value) * 0x1p-112f);
  return std::min((bits + 0xfff + (bits >> 13 & 1)) >> 13, 0x7c00u) | std::signbit(value) << 15;
}

float float_of(uint16_t f16) {
  if (!(f16 & 0x7c00)) return (f16 & 0x3ff) * (f16 & 0x8000 ? -0x1p-24f : 0x1p-24f);
  return std::bit_cast<float>(uint32_t(f16 & 0x7fff) << 13 | uint32_t(f16 & 0x8000) << 16) * 0x1p112f;
}

Panels::Panels(const Kernels& kernels, const Weights& weights) : weights_(weights), lanes_(kernels.lanes) {
  const Format format = weights.format;
  require(is_quantized(format), "Only quantized weights have panels.");
  columns_ = is_affine(format) ? kAffineGroup : kGroup, numbers_ = is_affine(format) ? 2 : 1;
  groups_ = tasks_for(weights.columns, columns_);
  words_ = columns_ / (format == Format::int4 || format == Format::affine4 ? 8 : 4);
  flips_ = kernels.has_signed_bytes && (format == Format::int8 || format == Format::affine8) ? 0x80808080 : 0;
}

Panels::Place Panels::place_of(int row, int index) const {
  const size_t vector = 4 * lanes_, group = size_t(row / (2 * lanes_)) * groups_ + index;
  char* start = const_cast<char*>(weights_.data) + group * (numbers_ + 2 * words_) * vector;
  const int lane = row & (2 * lanes_ - 1);
  // The bfloat16 scales of the two vectors of rows lie in pairs.
  const int number = numbers_ == 2 ? lane : (lane & (lanes_ - 1)) * 2 + (lane >= lanes_);
  return {start + 2 * number, start + numbers_ * vector + 4 * lane};
}

void Panels::get(int row, int index, Group& group) const {
  const Place place = place_of(row, index);
  for (int at = 0; at < std::min(numbers_, 2); ++at)
    std::memcpy(group.numbers + at, place.numbers + at * 4 * lanes_, 2);
  for (int at = 0; at < words_; ++at) {
    uint32_t word;
    std::memcpy(&word, place.words + at * 8 * lanes_, 4);
    std::memcpy(group.levels + 4 * at, &(word ^= flips_), 4);
  }
}

void Panels::put(int row, int index, const Group& group) const {
  const Place place = place_of(row, index);
  const int words = words_, lanes = lanes_;  // The stores below might change the members, for all the compiler knows.
  const uint32_t flips = flips_;
  for (int at = 0; at < std::min(numbers_, 2); ++at) std::memcpy(place.numbers + at * 4 * lanes, group.numbers + at, 2);
  for (int at = 0; at < words; ++at) {
    uint32_t word;
    std::memcpy(&word, group.levels + 4 * at, 4);
    std::memcpy(place.words + at * 8 * lanes, &(word ^= flips), 4);
  }
}

void Panels::widen(int row, const float* scales, float* to) const {
  const bool has_nibbles = level_bytes() < columns_;
  for (int index = 0; index < groups_; ++index) {
    Group group;
    get(row, index, group);
    float values[kGroup];
    for (int i = 0; i < columns_; ++i)
      values[i] = has_nibbles ? group.levels[i / 8 * 4 + i % 4] >> (i & 4) & 15 : group.levels[i];
    if (is_affine(weights_.format)) {
      const float first = float_of(group.numbers[0]), second = float_of(group.numbers[1]);
      for (int i = 0; i < kAffineGroup; ++i)
        values[i] = weights_.format == Format::split6 ? (values[i] - 32) * (i < kAffineGroup / 2 ? first : second)
                                                      : values[i] * first + second;
    } else {
      const float scale = std::bit_cast<float>(uint32_t(group.numbers[0]) << 16) / kGroup;
      for (float& value : values) value = (value - (has_nibbles ? 8 : 128)) * scale;
      for (int distance = 1; distance < kGroup; distance *= 2)
        for (int first = 0; first < kGroup; first += 2 * distance)
          for (int i = first; i < first + distance; ++i) {
            const float a = values[i], b = values[i + distance];
            values[i] = a + b, values[i + distance] = a - b;
          }
    }
    const int first = index * columns_, count = std::min(columns_, weights_.columns - first);
    for (int i = 0; i < count; ++i) to[first + i] = values[i] * (scales ? scales[first + i] : 1);
  }
}

}  // namespace tidar
