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

}  // namespace tidar
