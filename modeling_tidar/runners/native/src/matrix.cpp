#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "buffer.h"
#include "checks.h"
#include "thread_pool.h"

namespace tidar {

size_t bytes_of(Format format) { return format == Format::f32 ? 4 : 2; }

Matrix::Matrix(const Kernels& kernels, const Weights& weights, std::shared_ptr<const void> owner, size_t row_stride,
               size_t column_stride)
    : kernels_(&kernels), weights_(weights), column_stride_(column_stride), owner_(std::move(owner)) {
  require(weights.data && rows() > 0 && columns() > 0, "A matrix is empty.");
  row_stride_ = row_stride ? row_stride : dense_stride(), is_padded_ = !row_stride || columns() % 8 == 0;
  task_bytes_ =
      is_quantized() ? kernels.task_bytes(format(), columns()) : bytes_of(format()) * kTaskRows * dense_stride();
}

size_t Matrix::bytes_in(Format format) const {
  if (!*this) return 0;
  if (!tidar::is_quantized(format)) return rows() * dense_stride() * bytes_of(format);
  return tasks() * kernels_->task_bytes(format, columns());
}

Matrix Matrix::quantized_at(const Kernels& kernels, Format format, int rows, int columns, const Vector& scales,
                            std::shared_ptr<char> memory) {
  require(!scales.data || (scales.format == Format::f32 && scales.size == columns && !is_affine(format)),
          "The scales do not fit the columns.");
  Matrix matrix(kernels, {memory.get(), format, rows, columns}, memory);
  matrix.scales_ = scales;
  return matrix;
}

Matrix Matrix::quantized(Format format, const Vector& scales, std::shared_ptr<char> memory, int threads) const {
  require(*this && !is_quantized(), "Only floating-point weights can be quantized.");
  require(format == Format::int8 || format == Format::int4, "Weights can be quantized to int8 or int4.");
  const Matrix copy = quantized_at(*kernels_, format, rows(), columns(), scales, memory);
  ThreadPool::run(threads, [&](ThreadPool& pool) {
    std::vector<char> room(is_dense() ? 0 : pool.size() * task_bytes_);
    pool.each(tasks(), [&](int task, int thread) {
      kernels_->quantize(is_dense() ? weights_ : gather(task, room.data() + thread * task_bytes_),
                         is_dense() ? task * kTaskRows : 0, copy.scales(), format,
                         memory.get() + task * copy.task_bytes_);
    });
  });
  return copy;
}

Matrix Matrix::dense(std::shared_ptr<char> memory, int threads) const {
  require(*this && !is_quantized(), "Only floating-point weights can be copied.");
  ThreadPool::run(threads, [&](ThreadPool& pool) {
    pool.each(tasks(), [&](int task, int) { gather(task, memory.get() + task * task_bytes_); });
  });
  return {*kernels_, {memory.get(), format(), rows(), columns()}, memory};
}

Matrix Matrix::first_rows(int count) const {
  require(is_quantized() && count > 0 && count <= rows(),
          "Only a quantized matrix shares rows, and those that it has.");
  Matrix part = *this;
  part.weights_.rows = count;
  return part;
}

Matrix Matrix::rows_at(const std::vector<int>& rows) const {
  if (is_quantized()) {
    const int count = checked_size(rows.size());
    const Matrix copy = quantized_at(*kernels_, format(), count, columns(), scales_,
                                     allocate(tasks_for(count, kTaskRows) * task_bytes_));
    const Panels from = panels(), to = copy.panels();
    Group group;
    for (int at = 0; at < count; ++at)
      for (int index = 0; index < from.groups(); ++index) from.get(rows[at], index, group), to.put(at, index, group);
    return copy;
  }
  const size_t row_bytes = task_bytes_ / kTaskRows;
  const std::shared_ptr<char[]> memory(new char[rows.size() * row_bytes]);
  for (size_t index = 0; index < rows.size(); ++index) copy_rows(rows[index], 1, memory.get() + index * row_bytes);
  return {*kernels_, {memory.get(), format(), int(rows.size()), columns()}, memory};
}

Weights Matrix::gather(int task, char* room) const {
  const int count = std::min(kTaskRows, rows() - task * kTaskRows);
  copy_rows(task * kTaskRows, count, room);
  return {room, format(), count, columns()};
}

void Matrix::copy_rows(int first, int count, char* to) const {
  const size_t size = bytes_of(format()), row_bytes = task_bytes_ / kTaskRows, used = columns() * size;
  const char* from = weights_.data + first * row_stride_ * size;
  for (int row = 0; row < count; ++row) {
    if (column_stride_ == 1) std::memcpy(to + row * row_bytes, from + row * row_stride_ * size, used);
    std::memset(to + row * row_bytes + used, 0, row_bytes - used);
  }
  // A transposed matrix is read along its lines, a few at a time.
  const auto transpose = [&, stride = row_stride_, step = column_stride_]<size_t bytes>() {
    for (int start = 0, width = columns(); start < width; start += 16)
      for (int row = 0; row < count; ++row)
        for (int column = start; column < std::min(start + 16, width); ++column)
          std::memcpy(to + row * row_bytes + column * bytes, from + (row * stride + column * step) * bytes, bytes);
  };
  if (column_stride_ != 1) size == 4 ? transpose.operator()<4>() : transpose.operator()<2>();
}

void Matrix::read_row(int row, float* to) const {
  if (is_quantized()) return panels().widen(row, scales(), to);
  if (column_stride_ == 1) return kernels_->widen({weights_.data, format()}, row * row_stride_, columns(), to);
  for (int column = 0; column < columns(); ++column)
    kernels_->widen({weights_.data, format()}, row * row_stride_ + column * column_stride_, 1, to + column);
}

}  // namespace tidar
