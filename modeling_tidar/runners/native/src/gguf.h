// Takes the blocks of GGUF's common types apart into groups. Levels stay as they are. A scale or an offset that a file
// gives as the product of two numbers is rounded to float16.
#pragma once

#include <span>
#include <string>

#include "panels.h"

namespace tidar {

struct GgufType {
  static constexpr int kMostGroups = 8;

  const char* name;
  Format format;
  int groups, bytes;  // Of one block.
  void (*read)(const uint8_t* block, Group* groups);

  // Fills the rows from `first` to before `end`. `blocks` has those of the whole matrix.
  void read_rows(const uint8_t* blocks, int first, int end, const Panels& panels) const;
};

std::span<const GgufType> gguf_types();
const GgufType& gguf_type(const std::string& name);

}  // namespace tidar
