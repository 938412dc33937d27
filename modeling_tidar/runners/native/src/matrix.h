// The weights of a model: its own memory, or quantized copies.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels.h"
#include "panels.h"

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
  // Reads floating-point `weights` where they lie. The strides count numbers. Without them, it lies as `Weights` says.
  Matrix(const Kernels& kernels, const Weights& weights, std::shared_ptr<const void> owner, size_t row_stride = 0,
         size_t column_stride = 1);

  explicit operator bool() const { return kernels_; }
  const Kernels* kernels() const { return kernels_; }
  const Weights& weights() const { return weights_; }
  const float* scales() const { return reinterpret_cast<const float*>(scales_.data); }
  int rows() const { return weights_.rows; }
  int columns() const { return weights_.columns; }
  Format format() const { return weights_.format; }
  bool is_quantized() const { return tidar::is_quantized(format()); }
  Panels panels() const { return {*kernels_, weights_}; }
  // Whether the kernels can read it where it lies. Otherwise each product first gathers its rows, which is slow.
  bool is_dense() const { return column_stride_ == 1 && row_stride_ == dense_stride() && is_padded_; }
  size_t bytes() const { return bytes_in(format()); }
  size_t bytes_in(Format format) const;
  int tasks() const { return (rows() + kTaskRows - 1) / kTaskRows; }
  // The memory of one task, or nothing if there is no such task.
  Ahead memory_of(int task) const {
    if (task >= tasks() || !is_dense()) return {};
    const int count = is_quantized() ? kTaskRows : std::min(kTaskRows, rows() - task * kTaskRows);
    return {weights_.data + task * task_bytes_, task_bytes_ * count / kTaskRows};
  }

  // Returns a copy in int8 or int4, which lies in the `bytes_in(format)` at `memory`. If there are `scales`, each
  // column is divided by its own, and the inputs of products are multiplied by it.
  Matrix quantized(Format format, const Vector& scales, std::shared_ptr<char> memory, int threads) const;
  // Returns a quantized matrix without writing it. `memory` holds zeros, and has the bytes of all its tasks.
  static Matrix quantized_at(const Kernels& kernels, Format format, int rows, int columns, const Vector& scales,
                             std::shared_ptr<char> memory);
  // Returns a dense copy of a matrix that is not quantized, in the `bytes()` at `memory`.
  Matrix dense(std::shared_ptr<char> memory, int threads) const;
  // Copies the rows of one task of such a matrix to the `task_bytes()` at `room`, and returns them.
  Weights gather(int task, char* room) const;
  size_t task_bytes() const { return task_bytes_; }

  // Returns the first rows of a quantized matrix, in the same memory.
  Matrix first_rows(int count) const;
  // These two take any matrix. The first returns a dense copy of some rows, all of which must exist.
  Matrix rows_at(const std::vector<int>& rows) const;
  // Writes one row as floats.
  void read_row(int row, float* to) const;

 private:
  size_t dense_stride() const { return (columns() + 7) / 8 * 8; }
  void copy_rows(int first, int count, char* to) const;

  const Kernels* kernels_ = nullptr;
  Weights weights_;
  size_t task_bytes_ = 0, row_stride_ = 0, column_stride_ = 1;
  bool is_padded_ = true;
  Vector scales_;
  std::shared_ptr<const void> owner_;
};

}  // namespace tidar
