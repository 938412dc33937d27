// Reads and writes quantized weights row by row, in the panels of any instruction set. See `kernels/int_tile.h`.
#pragma once

#include <cstdint>
#include <cstring>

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

// Where a group of one row lies in its panel. Its words lie two vectors apart, and its numbers one.
struct GroupPlace {
  char *numbers, *words;
  int vector_bytes, group_bytes;
  uint32_t flips;  // The bits of a word that the instruction set wants the other way.

  // This is quickest with a `shape` that is a constant.
  void put(const Group& group, GroupShape shape) const {
    std::memcpy(numbers, group.numbers, 2);
    if (shape.numbers == 2) std::memcpy(numbers + vector_bytes, group.numbers + 1, 2);
    for (int at = 0; at < shape.words(); ++at) {
      uint32_t word;
      std::memcpy(&word, group.levels + 4 * at, 4);
      std::memcpy(words + at * 2 * vector_bytes, &(word ^= flips), 4);
    }
  }

  // Goes to the row's next group.
  void advance() {
    numbers += group_bytes;
    words += group_bytes;
  }
};

class Panels {
 public:
  Panels(const Kernels& kernels, const Weights& weights);

  int groups() const { return groups_; }
  // How many bytes of levels, and how many numbers, a group has.
  int level_bytes() const { return 4 * shape_.words(); }
  int numbers() const { return shape_.numbers; }

  GroupPlace place_of(int row, int index) const;
  void get(int row, int index, Group& group) const;
  void put(int row, int index, const Group& group) const;
  // Writes the values of a row. Each is multiplied by its column's scale, if there are any.
  void widen(int row, const float* scales, float* to) const;

 private:
  Weights weights_;
  GroupShape shape_;
  int lanes_, groups_;
  uint32_t flips_;
};

}  // namespace tidar
