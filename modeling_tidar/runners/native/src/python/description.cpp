// What Python describes a model with. See `model.h` and `sublayers.h` for the meaning of each part.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../instructions.h"
#include "../model.h"
#include "arrays.h"

namespace tidar {
namespace {

using namespace nb::literals;

Vector vector_of(const AnyArray& array) {
  const Format format = format_of(array, 1);
  require(array.size() == 1 || array.stride(0) == 1, "A weight is not contiguous.");
  return {{static_cast<const char*>(array.data()), format, checked_size(array.size())},
          std::make_shared<AnyArray>(array)};
}

Matrix matrix_of(const std::string& instructions, const AnyArray& array, bool exact) {
  const Format given = format_of(array, 2), format = exact && given == Format::bf16 ? Format::exact_bf16 : given;
  const Weights weights{static_cast<const char*>(array.data()), format, checked_size(array.shape(0)),
                        checked_size(array.shape(1))};
  return {kernels_named(instructions), weights, std::make_shared<AnyArray>(array), size_t(array.stride(0)),
          size_t(array.stride(1))};
}

Matrix quantize(Arena& arena, const Matrix& matrix, Format format, const Vector& scales, int threads) {
  const std::shared_ptr<char> memory = arena.take(matrix.bytes_in(format));
  nb::gil_scoped_release release;
  return matrix.quantized(format, scales, memory, threads);
}

Matrix dense(Arena& arena, const Matrix& matrix, int threads) {
  const std::shared_ptr<char> memory = arena.take(matrix.bytes());
  nb::gil_scoped_release release;
  return matrix.dense(memory, threads);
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
      .value("int4", Format::int4)
      .value("affine4", Format::affine4)
      .value("affine5", Format::affine5)
      .value("affine8", Format::affine8)
      .value("split3", Format::split3)
      .value("split6", Format::split6)
      .value("mxfp4", Format::mxfp4)
      .value("nonlinear4", Format::nonlinear4);
  nb::class_<Vector>(module, "Vector")
      .def(nb::init<>())
      .def(
          "__init__", [](Vector* self, const AnyArray& values) { new (self) Vector(vector_of(values)); },
          "values"_a.noconvert());
  nb::class_<Matrix> matrix(module, "Matrix");
  matrix.def(nb::init<>())
      .def(
          "__init__",
          [](Matrix* self, const std::string& instructions, const AnyArray& weights, bool exact) {
            new (self) Matrix(matrix_of(instructions, weights, exact));
          },
          "instructions"_a, "weights"_a.noconvert(), "exact"_a = false)
      .def_prop_ro("is_dense", &Matrix::is_dense)
      .def("memory", &memory_of, nb::rv_policy::reference_internal);
  nb::class_<Arena> arena(module, "Arena");
  arena.def(nb::init<>())
      .def("quantize", &quantize, "matrix"_a, "format"_a, "scales"_a, "threads"_a)
      .def("dense", &dense, "matrix"_a, "threads"_a);
  bind_quantized(matrix, arena);
  nb::class_<Linear>(module, "Linear").def(nb::init<Matrix, Vector>(), "weight"_a, "bias"_a = Vector());
  nb::class_<Lora>(module, "Lora")
      .def(nb::init<Matrix, std::vector<Matrix>, float, bool>(), "down"_a, "ups"_a, "scale"_a = 1.0f,
           "is_for_masks"_a = false);
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<>())
      .def(nb::init<std::vector<Linear>, std::vector<Lora>>(), "layers"_a, "loras"_a = std::vector<Lora>());
}

// Binds a struct that Python makes from keywords, which name its fields.
template <class... Types>
auto record(nb::module_& module, const char* name) {
  using Struct = typename nb::class_<Types...>::Type;
  return nb::class_<Types...>(module, name).def("__init__", [](nb::pointer_and_handle<Struct> self, nb::kwargs fields) {
    new (self.p) Struct();
    nb::inst_mark_ready(self.h);
    for (const auto [field, value] : fields) nb::setattr(self.h, field, value);
  });
}

// These two bind the struct `Name`, and one of its fields.
#define RECORD(Name, ...) record<Name __VA_OPT__(, ) __VA_ARGS__>(module, #Name)
#define FIELD(Name, field) def_rw(#field, &Name::field)

void bind_sublayers(nb::module_& module) {
  nb::enum_<Activation::Kind>(module, "ActivationKind")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu_squared", Activation::relu_squared)
      .value("clamped", Activation::clamped);
  RECORD(Activation).FIELD(Activation, kind).FIELD(Activation, alpha).FIELD(Activation, limit);
  RECORD(Norm)
      .FIELD(Norm, width)
      .FIELD(Norm, gain)
      .FIELD(Norm, bias)
      .FIELD(Norm, offset)
      .FIELD(Norm, epsilon)
      .FIELD(Norm, centers);
  RECORD(Heads).FIELD(Heads, first).FIELD(Heads, stride);
  RECORD(Attention)
      .FIELD(Attention, heads)
      .FIELD(Attention, kv_heads)
      .FIELD(Attention, head_width)
      .FIELD(Attention, queries)
      .FIELD(Attention, keys)
      .FIELD(Attention, values)
      .FIELD(Attention, gates)
      .FIELD(Attention, kv_layer)
      .FIELD(Attention, query_norm)
      .FIELD(Attention, key_norm)
      .FIELD(Attention, value_norm)
      .FIELD(Attention, rotary)
      .FIELD(Attention, turns_neighbours)
      .FIELD(Attention, window)
      .FIELD(Attention, sees_ahead)
      .FIELD(Attention, sees_spans)
      .FIELD(Attention, scale)
      .FIELD(Attention, cap)
      .FIELD(Attention, sinks)
      .FIELD(Attention, heat)
      .FIELD(Attention, heat_period);
  RECORD(Mlp).FIELD(Mlp, activation).FIELD(Mlp, layer_input);
  RECORD(Expert).def_rw("in_", &Expert::in).FIELD(Expert, out);
  RECORD(Experts)
      .FIELD(Experts, experts)
      .FIELD(Experts, activation)
      .FIELD(Experts, is_interleaved)
      .FIELD(Experts, top_k)
      .FIELD(Experts, router_norm)
      .FIELD(Experts, is_sigmoid)
      .FIELD(Experts, choice_bias)
      .FIELD(Experts, renormalizes)
      .FIELD(Experts, epsilon)
      .FIELD(Experts, factors);
  RECORD(Convolution).FIELD(Convolution, channels).FIELD(Convolution, taps).FIELD(Convolution, bias);
  RECORD(ShortConv, Convolution);
  RECORD(Recurrence, Convolution)
      .FIELD(Recurrence, heads)
      .FIELD(Recurrence, key_heads)
      .FIELD(Recurrence, key_width)
      .FIELD(Recurrence, value_width)
      .FIELD(Recurrence, log_rates)
      .FIELD(Recurrence, time_biases)
      .FIELD(Recurrence, norm);
  RECORD(DeltaNet, Recurrence);
  RECORD(Mamba2, Recurrence).FIELD(Mamba2, skips);
  RECORD(Sublayer)
      .FIELD(Sublayer, before)
      .def_rw("in_", &Sublayer::in)
      .FIELD(Sublayer, work)
      .FIELD(Sublayer, out)
      .FIELD(Sublayer, after)
      .FIELD(Sublayer, is_parallel)
      .FIELD(Sublayer, joint)
      .FIELD(Sublayer, scale)
      .FIELD(Sublayer, stream_scale);
}

}  // namespace

void bind_description(nb::module_& module) {
  bind_weights(module);
  bind_sublayers(module);
  RECORD(Guessing).FIELD(Guessing, rough_head).FIELD(Guessing, head_rows).FIELD(Guessing, mix).FIELD(Guessing, out);
  RECORD(LayerInputs)
      .FIELD(LayerInputs, table)
      .FIELD(LayerInputs, projection)
      .FIELD(LayerInputs, norm)
      .FIELD(LayerInputs, token_scale)
      .FIELD(LayerInputs, projection_scale)
      .FIELD(LayerInputs, scale);
  RECORD(Description)
      .FIELD(Description, embeddings)
      .FIELD(Description, mask_embeddings)
      .FIELD(Description, token_scale)
      .FIELD(Description, input_scale)
      .FIELD(Description, positions)
      .FIELD(Description, layer_inputs)
      .FIELD(Description, sublayers)
      .FIELD(Description, norm)
      .FIELD(Description, head)
      .FIELD(Description, logit_scale)
      .FIELD(Description, logit_cap)
      .FIELD(Description, guessing)
      .FIELD(Description, cache_format)
      .FIELD(Description, mask_limit);
  nb::class_<Model>(module, "Model")
      .def(nb::init<Description>())
      .def("with_loras", &Model::with_loras, "loras"_a)
      .def_prop_ro("bytes", &Model::bytes)
      .def_prop_ro("kv_layers", [](const Model& model) { return model.kv_shapes.size(); })
      .def_prop_ro("has_mixers", [](const Model& model) { return !model.mixer_shapes.empty(); })
      .def_prop_ro("slot_grain", [](const Model& model) {
        // Each expert gets only a few of a step's slots, and each further slot may add experts.
        for (const Sublayer& sublayer : model.sublayers)
          if (std::holds_alternative<Experts>(sublayer.work)) return 1;
        return model.kernels->slot_grain(model.sublayers[0].in.first().format());
      });
}

}  // namespace tidar
