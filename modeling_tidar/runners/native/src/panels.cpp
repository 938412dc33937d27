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

uint32_t Group::quad_at(int quad, int bits) const {
  const QuadPlace place = place_of_quad(quad, bits);
  uint32_t word, next = 0;
  std::memcpy(&word, levels + 4 * place.word, 4);
  if (place.next_mask) std::memcpy(&next, levels + 4 * place.word + 4, 4);
  return (word >> place.shift & place.mask) | (next << (8 - place.shift) & place.next_mask);
}

namespace {

// Multiplies `kGroup` values by the Hadamard matrix.
void turn(float* values) {
  for (int distance = 1; distance < kGroup; distance *= 2)
    for (int first = 0; first < kGroup; first += 2 * distance)
      for (int i = first; i < first + distance; ++i) {
        const float a = values[i], b = values[i + distance];
        values[i] = a + b, values[i + distance] = a - b;
      }
}

void widen_group(const Group& group, Format format, float* values) {
  const GroupShape shape = group_shape(format);
  uint8_t levels[kGroup] = {};
  for (int quad = 0; quad < shape.columns / 4; ++quad) {
    const uint32_t four = group.quad_at(quad, shape.bits);
    std::memcpy(levels + 4 * quad, &four, 4);
  }
  float numbers[2] = {};
  for (int at = 0; at < shape.numbers; ++at)
    numbers[at] = shape.is_bf16 ? std::bit_cast<float>(uint32_t(group.numbers[at]) << 16) : float_of(group.numbers[at]);
  const int middle = 1 << (shape.bits - 1);
  if (!is_affine(format)) {
    for (int i = 0; i < kGroup; ++i) values[i] = (levels[i] - middle) * (numbers[0] / kGroup);
    turn(values);
  } else if (has_table(format)) {
    for (int i = 0; i < kAffineGroup; ++i) values[i] = table_of(format)[levels[i]] * numbers[0];
  } else if (is_split(format)) {
    for (int i = 0; i < kAffineGroup; ++i) values[i] = (levels[i] - middle) * numbers[2 * i / kAffineGroup];
  } else {
    for (int i = 0; i < kAffineGroup; ++i) values[i] = levels[i] * numbers[0] + numbers[1];
  }
}

}  // namespace

Panels::Panels(const Kernels& kernels, const Weights& weights)
    : weights_(weights), shape_(group_shape(weights.format)), lanes_(kernels.lanes) {
  require(is_quantized(weights.format), "Only quantized weights have panels.");
  groups_ = tasks_for(weights.columns, shape_.columns);
  words_ = shape_.columns * shape_.bits / 32;
  flips_ = kernels.has_signed_bytes && shape_.bits == 8 ? 0x80808080 : 0;
}

Panels::Place Panels::place_of(int row, int index) const {
  const size_t group = size_t(row / (2 * lanes_)) * groups_ + index;
  char* start = const_cast<char*>(weights_.data) + group * group_bytes();
  const int lane = row & (2 * lanes_ - 1);
  // The bfloat16 scales of the two vectors of rows lie in pairs.
  const int number = shape_.is_bf16 ? (lane & (lanes_ - 1)) * 2 + (lane >= lanes_) : lane;
  return {start + 2 * number, start + shape_.numbers * 4 * lanes_ + 4 * lane};
}

void Panels::get(int row, int index, Group& group) const {
  const Place place = place_of(row, index);
  for (int at = 0; at < std::min(shape_.numbers, 2); ++at)
    std::memcpy(group.numbers + at, place.numbers + at * 4 * lanes_, 2);
  for (int at = 0; at < words_; ++at) {
    uint32_t word;
    std::memcpy(&word, place.words + at * 8 * lanes_, 4);
    std::memcpy(group.levels + 4 * at, &(word ^= flips_), 4);
  }
}

void Panels::put(int row, int first, std::span<const Group> groups) const {
  // The stores below might change the members, for all the compiler knows.
  const int numbers = std::min(shape_.numbers, 2), words = words_, lanes = lanes_;
  const uint32_t flips = flips_;
  const size_t step = group_bytes();
  const Place place = place_of(row, first);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (int at = 0; at < numbers; ++at)
      std::memcpy(place.numbers + index * step + at * 4 * lanes, groups[index].numbers + at, 2);
    for (int at = 0; at < words; ++at) {
      uint32_t word;
      std::memcpy(&word, groups[index].levels + 4 * at, 4);
      std::memcpy(place.words + index * step + at * 8 * lanes, &(word ^= flips), 4);
    }
  }
}

void Panels::widen(int row, const float* scales, float* to) const {
  for (int index = 0; index < groups_; ++index) {
    Group group;
    get(row, index, group);
    float values[kGroup];
    widen_group(group, weights_.format, values);
    const int first = index * shape_.columns, count = std::min(shape_.columns, weights_.columns - first);
    for (int i = 0; i < count; ++i) to[first + i] = values[i] * (scales ? scales[first + i] : 1);
  }
}

}  // namespace tidar
