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
  void (*read)(const uint8_t* block, Group* groups);
};

constexpr int kMostGgufGroups = 8;

std::span<const GgufType> gguf_types();
const GgufType& gguf_type(const std::string& name);

}  // namespace tidar
