// The weights of a model: its own memory, or quantized copies.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"

namespace tidar {

size_t bytes_of(Format format);

// A bias or the gain of a norm. It keeps the memory of its `owner` alive.
struct Vector : Values {
  std::shared_ptr<const void> owner;
};

// The weights of a linear layer, for the products of one instruction set.
class Matrix {
 public:
  Matrix() = default;
  // Reads floating-point `weights` where they lie.
  Matrix(const Kernels& kernels, const Weights& weights, std::shared_ptr<const void> owner);

  explicit operator bool() const { return kernels_; }
  const Kernels* kernels() const { return kernels_; }
  const Weights& weights() const { return weights_; }
  const float* scales() const { return reinterpret_cast<const float*>(scales_.data); }
  int rows() const { return weights_.rows; }
  int columns() const { return weights_.columns; }
  Format format() const { return weights_.format; }
  bool is_quantized() const { return format() == Format::int8 || format() == Format::int4; }
  size_t bytes() const { return bytes_in(format()); }
  size_t bytes_in(Format format) const;
  int tasks() const { return (rows() + kTaskRows - 1) / kTaskRows; }
  // The memory of one task, or nothing if there is no such task.
  Ahead memory_of(int task) const {
    return task < tasks() ? Ahead{weights_.data + task * task_bytes_, task_bytes_} : Ahead{};
  }

  // Returns a copy in int8 or int4, which lies in the `bytes_in(format)` at `memory`. If there are `scales`, each
  // column is divided by its own, and the inputs of products are multiplied by it.
  Matrix quantized(Format format, const Vector& scales, std::shared_ptr<char> memory, int threads) const;
  // Returns such a copy without writing it. `memory` is to get the bytes of one that was made before.
  Matrix copy_at(Format format, const Vector& scales, std::shared_ptr<char> memory) const;
  // Returns a copy of some rows, all of which must exist, of a matrix that is not quantized.
  Matrix rows_at(const std::vector<int>& rows) const;
  // Writes one row of such a matrix as floats.
  void read_row(int row, float* to) const;

 private:
  const Kernels* kernels_ = nullptr;
  Weights weights_;
  size_t task_bytes_ = 0;
  Vector scales_;
  std::shared_ptr<const void> owner_;
};

}  // namespace tidar
