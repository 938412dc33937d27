// What Python describes a model with. See `model.h` for the meaning of each part.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../instructions.h"
#include "../model.h"
#include "arrays.h"

namespace tidar {
namespace {

using namespace nb::literals;

// Hands out memory for quantized copies. One large piece can lie in huge pages, where many small ones could not.
class Arena {
 public:
  std::shared_ptr<char> take(size_t bytes) {
    if (bytes > size_ - used_) {
      const size_t size = std::max({bytes, std::min(4 * size_, size_t(1) << 28), size_t(1) << 20});
      memory_ = allocate(size), size_ = size, used_ = 0;
    }
    used_ += bytes;
    return {memory_, memory_.get() + used_ - bytes};
  }

 private:
  std::shared_ptr<char> memory_;
  size_t size_ = 0, used_ = 0;
};

Vector vector_of(const AnyArray& array) {
  const Format format = format_of(array, 1);
  return {{static_cast<const char*>(array.data()), format, checked_size(array.size())},
          std::make_shared<AnyArray>(array)};
}

Matrix matrix_of(const std::string& instructions, const AnyArray& array, bool exact) {
  const Format given = format_of(array, 2), format = exact && given == Format::bf16 ? Format::exact_bf16 : given;
  const Weights weights{static_cast<const char*>(array.data()), format, checked_size(array.shape(0)),
                        checked_size(array.shape(1))};
  return {kernels_named(instructions), weights, std::make_shared<AnyArray>(array)};
}

Matrix quantize(Arena& arena, const Matrix& matrix, Format format, const Vector& scales, int threads) {
  const std::shared_ptr<char> memory = arena.take(matrix.bytes_in(format));
  nb::gil_scoped_release release;
  return matrix.quantized(format, scales, memory, threads);
}

Matrix reserve(Arena& arena, const Matrix& matrix, Format format, const Vector& scales) {
  return matrix.copy_at(format, scales, arena.take(matrix.bytes_in(format)));
}

auto memory_of(const Matrix& matrix) {
  require(matrix && matrix.is_quantized(), "Only a quantized copy shows its memory.");
  return nb::ndarray<nb::numpy, uint8_t>(const_cast<char*>(matrix.weights().data), {matrix.bytes()});
}

void bind_weights(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("bfloat16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4);
  nb::class_<Vector>(module, "Vector")
      .def(nb::init<>())
      .def(
          "__init__", [](Vector* self, const AnyArray& values) { new (self) Vector(vector_of(values)); },
          "values"_a.noconvert());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<>())
      .def(
          "__init__",
          [](Matrix* self, const std::string& instructions, const AnyArray& weights, bool exact) {
            new (self) Matrix(matrix_of(instructions, weights, exact));
          },
          "instructions"_a, "weights"_a.noconvert(), "exact"_a = false)
      .def("memory", &memory_of, nb::rv_policy::reference_internal);
  nb::class_<Arena>(module, "Arena")
      .def(nb::init<>())
      .def("quantize", &quantize, "matrix"_a, "format"_a, "scales"_a, "threads"_a)
      .def("reserve", &reserve, "matrix"_a, "format"_a, "scales"_a);
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<Matrix, Vector, Matrix>(), "weight"_a, "bias"_a = Vector(), "up"_a = Matrix());
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<>())
      .def(nb::init<std::vector<Linear>, Matrix>(), "layers"_a, "down"_a = Matrix());
}

void bind_layers(nb::module_& module) {
  nb::class_<Norm>(module, "Norm")
      .def(nb::init<>())
      .def(nb::init<Vector, float, float>(), "gain"_a, "offset"_a, "epsilon"_a);
  nb::class_<Branch>(module, "Branch")
      .def(nb::init<Norm, Projection, Projection, Norm>(), "before"_a, "first"_a, "second"_a, "after"_a);
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<Branch, Branch, Norm, Norm, int, int, float, float>(), "attention"_a, "feed_forward"_a,
           "query_norm"_a, "key_norm"_a, "rotary"_a, "window"_a, "scale"_a, "cap"_a);
  nb::class_<Guessing>(module, "Guessing")
      .def(nb::init<Projection, Matrix, Projection, Projection>(), "rough_head"_a, "head_rows"_a, "mix"_a, "out"_a);
  nb::class_<Settings>(module, "Settings")
      .def(nb::init<int, int, int, Format, bool, float, float, float, float, float, int>(), "heads"_a, "kv_heads"_a,
           "head_width"_a, "cache_format"_a, "is_gelu"_a, "token_scale"_a, "input_scale"_a, "branch_scale"_a,
           "logit_scale"_a, "logit_cap"_a, "mask_limit"_a);
}

void make_model(Model* self, const Settings& settings, const Matrix& embeddings, const Matrix& mask_embeddings,
                const std::vector<Layer>& layers, const Norm& norm, const Projection& head, const Guessing& guessing) {
  Model model{settings, embeddings.kernels(), embeddings, mask_embeddings, layers, norm, head, guessing};
  model.check();
  new (self) Model(std::move(model));
}

}  // namespace

void bind_description(nb::module_& module) {
  bind_weights(module);
  bind_layers(module);
  nb::class_<Model>(module, "Model")
      .def("__init__", &make_model, "settings"_a, "embeddings"_a, "mask_embeddings"_a, "layers"_a, "norm"_a, "head"_a,
           "guessing"_a)
      .def_prop_ro("bytes", &Model::bytes)
      .def_prop_ro("slot_grain", [](const Model& model) {
        return model.kernels->slot_grain(model.layers[0].attention.in.first().format());
      });
}

}  // namespace tidar
