#include "matrix.h"

#include <cstring>

#include "buffer.h"
#include "checks.h"
#include "thread_pool.h"

namespace tidar {

size_t bytes_of(Format format) { return format == Format::f32 ? 4 : 2; }

Matrix::Matrix(const Kernels& kernels, const Weights& weights, std::shared_ptr<const void> owner)
    : kernels_(&kernels), weights_(weights), owner_(std::move(owner)) {
  require(weights.data && rows() > 0 && columns() > 0, "A matrix is empty.");
  require(columns() % 8 == 0, "The inputs of each linear layer must be a multiple of 8.");
  task_bytes_ = is_quantized() ? kernels.task_bytes(format(), columns()) : bytes_of(format()) * kTaskRows * columns();
}

size_t Matrix::bytes_in(Format format) const {
  if (!*this) return 0;
  if (format != Format::int8 && format != Format::int4) return size_t(rows()) * columns() * bytes_of(format);
  return tasks() * kernels_->task_bytes(format, columns());
}

Matrix Matrix::copy_at(Format format, const Vector& scales, std::shared_ptr<char> memory) const {
  require(*this && !is_quantized(), "Only floating-point weights can be quantized.");
  require(!scales.data || (scales.format == Format::f32 && scales.size == columns()), "Each column needs a scale.");
  Matrix copy(*kernels_, {memory.get(), format, rows(), columns()}, memory);
  copy.scales_ = scales;
  require(copy.is_quantized(), "Weights can be quantized to int8 or int4.");
  return copy;
}

Matrix Matrix::quantized(Format format, const Vector& scales, std::shared_ptr<char> memory, int threads) const {
  const Matrix copy = copy_at(format, scales, memory);
  ThreadPool::run(threads, [&](ThreadPool& pool) {
    pool.each(tasks(), [&](int task, int) {
      kernels_->quantize(weights_, task * kTaskRows, copy.scales(), format, memory.get() + task * copy.task_bytes_);
    });
  });
  return copy;
}

Matrix Matrix::rows_at(const std::vector<int>& rows) const {
  const size_t row_bytes = columns() * bytes_of(format());
  const std::shared_ptr<char[]> memory(new char[rows.size() * row_bytes]);
  for (size_t index = 0; index < rows.size(); ++index)
    std::memcpy(memory.get() + index * row_bytes, weights_.data + rows[index] * row_bytes, row_bytes);
  return {*kernels_, {memory.get(), format(), int(rows.size()), columns()}, memory};
}

void Matrix::read_row(int row, float* to) const {
  kernels_->widen({weights_.data, format()}, size_t(row) * columns(), columns(), to);
}

}  // namespace tidar
