// Tensors and arrays, as they cross the boundary to Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <span>

#include "../buffer.h"
#include "../checks.h"
#include "../matrix.h"

namespace tidar {

namespace nb = nanobind;

// A tensor of any dtype. It is never converted, so it is always the caller's own memory.
using AnyArray = nb::ndarray<nb::ro, nb::device::cpu>;
template <class Value, int dimensions>
using Array = nb::ndarray<const Value, nb::ndim<dimensions>, nb::c_contig, nb::device::cpu>;
template <int dimensions>
using FloatArray = Array<float, dimensions>;
using NewArray = nb::ndarray<nb::numpy, float>;

// An array that was given as None is empty.
auto span_of(const auto& array) {
  return std::span(array.is_valid() ? array.data() : nullptr, array.is_valid() ? array.size() : 0);
}

// Floats that can be filled without the GIL, and then become an array.
class Result {
 public:
  explicit Result(size_t count) : data_(new float[count + 16]) {}

  // They start on a cache line.
  float* data() { return data_.get() + -uintptr_t(data_.get()) % 64 / sizeof(float); }

  NewArray as_array(std::initializer_list<size_t> shape) {
    float* start = data();
    return {start, shape,
            nb::capsule(data_.release(), [](void* values) noexcept { delete[] static_cast<float*>(values); })};
  }

 private:
  std::unique_ptr<float[]> data_;
};

// Checks that an array holds floating-point weights, and returns their format.
inline Format format_of(const AnyArray& array, size_t dimensions) {
  require(array.ndim() == dimensions && array.size() > 0, "A weight has the wrong shape.");
  for (size_t axis = 0; axis < dimensions; ++axis)
    require(array.stride(axis) > 0, "A weight repeats its values, or lies backwards.");
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) { return array.dtype() == nb::dlpack::dtype{uint8_t(code), bits, 1}; };
  require(is(Code::Float, 32) || is(Code::Float, 16) || is(Code::Bfloat, 16),
          "A weight is not float32, float16 or bfloat16.");
  return is(Code::Float, 32) ? Format::f32 : is(Code::Float, 16) ? Format::f16 : Format::bf16;
}

void bind_description(nb::module_& module);
void bind_quantized(nb::class_<Matrix>& matrix, nb::class_<Arena>& arena);
void bind_running(nb::module_& module);

}  // namespace tidar
