// Reads and writes quantized weights row by row, in the panels of any instruction set. See `kernels/int_tile.h`.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "kernels.h"

namespace tidar {

// One group of one row, as files hold it. `formats.h` says how its levels lie, and what its numbers mean.
struct Group {
  alignas(16) uint8_t levels[kGroup];
  uint16_t numbers[2];

  // Packs the levels of an affine format, which are given as one byte for each column.
  template <int bits>
  void set_levels(const uint8_t* bytes) {
    uint32_t words[bits + 1] = {};
#pragma GCC unroll 8
    for (int quad = 0; quad < kAffineGroup / 4; ++quad) {
      const QuadPlace place = place_of_quad(quad, bits);
      uint32_t four;
      std::memcpy(&four, bytes + 4 * quad, 4);
      words[place.word] |= (four & place.mask) << place.shift;
      words[place.word + 1] |= (four & place.next_mask) >> (8 - place.shift);
    }
    std::memcpy(levels, words, 4 * bits);
  }
  // Returns the levels of one quad, as bytes.
  uint32_t quad_at(int quad, int bits) const;
};

class Panels {
 public:
  Panels(const Kernels& kernels, const Weights& weights);

  int groups() const { return groups_; }
  // How many bytes of levels, and how many numbers, a group has.
  int level_bytes() const { return 4 * words_; }
  int numbers() const { return shape_.numbers; }

  void get(int row, int index, Group& group) const;
  void put(int row, int first, std::span<const Group> groups) const;
  void put(int row, int index, const Group& group) const { put(row, index, {&group, 1}); }
  // Writes the values of a row. Each is multiplied by its column's scale, if there are any.
  void widen(int row, const float* scales, float* to) const;

 private:
  struct Place {
    char *numbers, *words;
  };
  Place place_of(int row, int index) const;
  size_t group_bytes() const { return size_t(shape_.numbers + 2 * words_) * 4 * lanes_; }

  Weights weights_;
  GroupShape shape_;
  int lanes_, groups_, words_;
  uint32_t flips_;
};

uint16_t f16_of(float value);
float float_of(uint16_t f16);

}  // namespace tidar
