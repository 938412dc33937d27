// Takes the blocks of GGUF's common types apart into groups. Levels stay as they are. A scale or an offset that a file
// gives as the product of two numbers is rounded to float16.
#pragma once

#include <span>
#include <string>

#include "panels.h"

namespace tidar {

struct GgufType {
  const char* name;
  Format format;
  int groups, bytes;  // Of one block.
  // Fills one row from its blocks.
  void (*read_row)(const uint8_t* blocks, int row, const Panels& panels);
};

std::span<const GgufType> gguf_types();
const GgufType& gguf_type(const std::string& name);

}  // namespace tidar
