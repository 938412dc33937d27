// Quantized matrices, to and from the arrays that files hold. `formats.h` says how those lie.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "../buffer.h"
#include "../gguf.h"
#include "../instructions.h"
#include "../thread_pool.h"
#include "arrays.h"

namespace tidar {
namespace {

using Bytes = Array<uint8_t, 2>;
using Numbers = Array<int16_t, 2>;
template <class Value>
using Room = nb::ndarray<Value, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Calls `work(row)` for each row. A thread takes whole tasks, since the rows of one share cache lines.
void for_rows(int rows, int threads, const auto& work) {
  nb::gil_scoped_release release;
  ThreadPool::run(threads, [&](ThreadPool& pool) {
    pool.each(tasks_for(rows, kTaskRows), [&](int task, int) {
      for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) work(row);
    });
  });
}

Matrix empty(Arena& arena, const std::string& instructions, Format format, size_t rows, size_t columns,
             const Vector& scales) {
  const Kernels& kernels = kernels_named(instructions);
  require(is_quantized(format), "The format is not a quantized one.");
  const size_t bytes = tasks_for(checked_size(rows), kTaskRows) * kernels.task_bytes(format, checked_size(columns));
  return Matrix::quantized_at(kernels, format, int(rows), int(columns), scales, arena.take(bytes));
}

Matrix from_gguf(Arena& arena, const std::string& instructions, const std::string& name, const Bytes& blocks,
                 int threads) {
  const GgufType& type = gguf_type(name);
  const size_t count = blocks.shape(1) / type.bytes;
  require(blocks.shape(1) % type.bytes == 0, "A row is no whole number of blocks.");
  const Matrix matrix =
      empty(arena, instructions, type.format, blocks.shape(0), count * type.groups * kAffineGroup, {});
  const Panels panels = matrix.panels();
  for_rows(matrix.rows(), threads, [&](int row) { type.read_row(blocks.data() + row * blocks.shape(1), row, panels); });
  return matrix;
}

// Returns how many bytes of levels, and how many numbers, a row has.
std::pair<size_t, size_t> row_sizes(const Matrix& matrix) {
  const Panels panels = matrix.panels();
  return {size_t(panels.groups()) * panels.level_bytes(), size_t(panels.groups()) * panels.numbers()};
}

// Calls `work(panels, row, index, group, levels, numbers)` for each group, with where the two arrays have it.
void for_groups(const Matrix& matrix, const auto& levels, const auto& numbers, size_t level_bytes, int threads,
                const auto& work) {
  const Panels panels = matrix.panels();
  const size_t groups = panels.groups();
  require(levels.shape(0) == size_t(matrix.rows()) && numbers.shape(0) == levels.shape(0) &&
              levels.shape(1) == groups * level_bytes && numbers.shape(1) == groups * panels.numbers(),
          "The levels or the scales of a matrix have the wrong shape.");
  for_rows(matrix.rows(), threads, [&](int row) {
    Group group;
    for (size_t index = 0, at = row * groups; index < groups; ++index, ++at)
      work(panels, row, int(index), group, levels.data() + at * level_bytes, numbers.data() + at * panels.numbers());
  });
}

// These sizes are constants, so that the copies are a few instructions.
void copy_group(const Panels& panels, uint8_t* levels, const uint8_t* from_levels, void* numbers,
                const void* from_numbers) {
  int at = 0;
  for (; at + 16 <= panels.level_bytes(); at += 16) std::memcpy(levels + at, from_levels + at, 16);
  for (; at < panels.level_bytes(); at += 4) std::memcpy(levels + at, from_levels + at, 4);
  panels.numbers() == 1 ? std::memcpy(numbers, from_numbers, 2) : std::memcpy(numbers, from_numbers, 4);
}

void write(const Matrix& matrix, const Bytes& levels, const Numbers& numbers, int threads) {
  // Checkpoints in format 4 have a whole byte for each level of `split6`.
  const bool has_whole_bytes = matrix.format() == Format::split6 && levels.shape(1) == size_t(matrix.columns());
  const auto put = [&](const Panels& panels, int row, int index, Group& group, const uint8_t* bytes, const auto* from) {
    copy_group(panels, group.levels, bytes, group.numbers, from);
    if (has_whole_bytes) group.set_levels<6>(bytes);
    panels.put(row, index, group);
  };
  for_groups(matrix, levels, numbers, has_whole_bytes ? kAffineGroup : matrix.panels().level_bytes(), threads, put);
}

void read(const Matrix& matrix, const Room<uint8_t>& levels, const Room<int16_t>& numbers, int threads) {
  const auto get = [](const Panels& panels, int row, int index, Group& group, uint8_t* bytes, auto* to) {
    panels.get(row, index, group);
    copy_group(panels, bytes, group.levels, to, group.numbers);
  };
  for_groups(matrix, levels, numbers, matrix.panels().level_bytes(), threads, get);
}

void check_rows(const Matrix& matrix, const std::vector<int>& rows) {
  for (int row : rows)
    if (row < 0 || row >= matrix.rows()) throw nb::index_error("An index is out of range.");
}

NewArray widened(const Matrix& matrix, const std::vector<int>& rows, int threads) {
  check_rows(matrix, rows);
  const size_t columns = matrix.columns();
  Result values(rows.size() * columns);
  for_rows(checked_size(rows.size()), threads,
           [&](int at) { matrix.read_row(rows[at], values.data() + at * columns); });
  return values.as_array({rows.size(), columns});
}

}  // namespace

void bind_quantized(nb::class_<Matrix>& matrix, nb::class_<Arena>& arena) {
  using namespace nb::literals;
  arena.def("empty", &empty, "instructions"_a, "format"_a, "rows"_a, "columns"_a, "scales"_a)
      .def("from_gguf", &from_gguf, "instructions"_a, "type"_a, "blocks"_a, "threads"_a);
  matrix.def_prop_ro("format", &Matrix::format)
      .def_prop_ro("instructions", [](const Matrix& own) { return std::string(own ? own.kernels()->name : ""); })
      .def_prop_ro("shape", [](const Matrix& own) { return std::pair(own.rows(), own.columns()); })
      .def_prop_ro("row_sizes", &row_sizes)
      .def("write", &write, "levels"_a, "numbers"_a, "threads"_a)
      .def("read", &read, "levels"_a.noconvert(), "numbers"_a.noconvert(), "threads"_a)
      .def("widened", &widened, "rows"_a, "threads"_a)
      .def("first_rows", &Matrix::first_rows, "count"_a)
      .def("rows_at", [](const Matrix& own, const std::vector<int>& rows) {
        check_rows(own, rows);
        return own.rows_at(rows);
      });
}

}  // namespace tidar
