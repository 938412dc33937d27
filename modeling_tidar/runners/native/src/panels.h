// Reads and writes quantized weights row by row, in the panels of any instruction set. See `kernels/int_tile.h`.
#pragma once

#include <cstdint>

#include "kernels.h"

namespace tidar {

// One group of one row, as files hold it. Levels are unsigned. In 4 bits, the bytes of a word have its first four
// columns in their lower halves. `Format` says what the numbers mean.
struct Group {
  alignas(16) uint8_t levels[64];
  uint16_t numbers[2];
};

class Panels {
 public:
  Panels(const Kernels& kernels, const Weights& weights);

  int groups() const { return groups_; }
  // How many bytes of levels, and how many numbers, a group has.
  int level_bytes() const { return 4 * words_; }
  int numbers() const { return numbers_; }

  void get(int row, int index, Group& group) const;
  void put(int row, int index, const Group& group) const;
  // Writes the values of a row. Each is multiplied by its column's scale, if there are any.
  void widen(int row, const float* scales, float* to) const;

 private:
  struct Place {
    char *numbers, *words;
  };
  Place place_of(int row, int index) const;

  Weights weights_;
  int lanes_, columns_, groups_, numbers_, words_;
  uint32_t flips_;
};

uint16_t f16_of(float value);
float float_of(uint16_t f16);

}  // namespace tidar
