#include "panels.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "checks.h"
#include "float16.h"

namespace tidar {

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
  flips_ = kernels.has_signed_bytes && shape_.bits == 8 ? 0x80808080 : 0;
}

GroupPlace Panels::place_of(int row, int index) const {
  const int vector_bytes = 4 * lanes_, group_bytes = (shape_.numbers + 2 * shape_.words()) * vector_bytes;
  const size_t group = size_t(row / (2 * lanes_)) * groups_ + index;
  char* start = const_cast<char*>(weights_.data) + group * group_bytes;
  const int lane = row & (2 * lanes_ - 1);
  // The bfloat16 scales of the two vectors of rows lie in pairs.
  const int number = shape_.is_bf16 ? (lane & (lanes_ - 1)) * 2 + (lane >= lanes_) : lane;
  return {start + 2 * number, start + shape_.numbers * vector_bytes + 4 * lane, vector_bytes, group_bytes, flips_};
}

void Panels::get(int row, int index, Group& group) const {
  const GroupPlace place = place_of(row, index);
  std::memcpy(group.numbers, place.numbers, 2);
  if (shape_.numbers == 2) std::memcpy(group.numbers + 1, place.numbers + place.vector_bytes, 2);
  for (int at = 0; at < shape_.words(); ++at) {
    uint32_t word;
    std::memcpy(&word, place.words + at * 2 * place.vector_bytes, 4);
    std::memcpy(group.levels + 4 * at, &(word ^= flips_), 4);
  }
}

void Panels::put(int row, int index, const Group& group) const { place_of(row, index).put(group, shape_); }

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
