// Finds the instruction sets that this machine can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tidar {

// Returns the tables that were built and that the CPU supports, the fastest first.
const std::vector<const Kernels*>& available_kernels();

// Returns the one of those with this name, or throws.
const Kernels& kernels_named(const std::string& name);

// While it lives, this thread may reshape AMX's registers. Other libraries shape them once, and crash if that is
// undone.
class KeptTileShapes {
 public:
  KeptTileShapes();
  ~KeptTileShapes();

 private:
  [[maybe_unused]] alignas(64) char shapes_[64] = {};
};

}  // namespace tidar
