// The extension module. It is private to `modeling_tidar.native`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "../gguf.h"
#include "../instructions.h"
#include "arrays.h"

NB_MODULE(_tidar_native, module) {
  nanobind::set_leak_warnings(false);  // A model may well be alive when Python exits.
  tidar::bind_description(module);
  tidar::bind_running(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const tidar::Kernels* kernels : tidar::available_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("gguf_types", [] {
    std::vector<std::string> names;
    for (const tidar::GgufType& type : tidar::gguf_types()) names.emplace_back(type.name);
    return names;
  });
}
