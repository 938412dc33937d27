#include "harness.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "buffer.h"
#include "float16.h"
#include "instructions.h"

namespace tidar {
namespace {

std::map<std::string, Test>& tests() {
  static std::map<std::string, Test> all;
  return all;
}

int failures = 0;

std::shared_ptr<char[]> bytes_for(const Numbers& values, Format format) {
  const std::shared_ptr<char[]> memory(new char[values.size() * bytes_of(format)]);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t half = format == Format::f16 ? f16_of(values[i]) : std::bit_cast<uint32_t>(values[i]) >> 16;
    format == Format::f32 ? memcpy(&memory[4 * i], &values[i], 4) : memcpy(&memory[2 * i], &half, 2);
  }
  return memory;
}

// Returns the integers that a format's scale multiplies, by their levels. These lie around 0.
std::vector<int> integers_of(Format format) {
  const int count = 1 << group_shape(format).bits;
  std::vector<int> integers;
  for (int level = 0; level < count; ++level)
    integers.push_back(has_table(format) ? table_of(format)[level] : level - count / 2);
  return integers;
}

// Rounds 32 values to the nearest that a group can have. A split format gets a negative scale for its second half.
Group group_of(const Numbers& values, Format format) {
  const GroupShape shape = group_shape(format);
  const std::vector<int> integers = integers_of(format);
  float size = 1e-3;
  for (float value : values) size = std::max(size, std::abs(value));
  const float wanted = size / std::ranges::max(integers);
  Group group{};
  group.numbers[0] = shape.is_bf16 ? (std::bit_cast<uint32_t>(wanted) + 0x8000) >> 16 : f16_of(wanted);
  const float scale = shape.is_bf16 ? std::bit_cast<float>(group.numbers[0] << 16) : float_of(group.numbers[0]);
  group.numbers[1] = f16_of(is_split(format) ? -scale : integers[0] * scale);
  for (int column = 0; column < kAffineGroup; ++column) {
    const float target = values[column] / (is_split(format) && column >= 16 ? -scale : scale);
    const auto error_of = [&](int integer) { return std::abs(integer - target); };
    const int level = shape.bits == 8 ? 128 + std::lround(target)
                                      : std::ranges::min_element(integers, {}, error_of) - integers.begin();
    for (int bit = 0, at = column / 4 * shape.bits; bit < shape.bits; ++bit, ++at)
      group.levels[at / 8 * 4 + column % 4] |= (level >> bit & 1) << at % 8;
  }
  return group;
}

Matrix affine_of(const Kernels& kernels, const Numbers& values, int rows, Format format) {
  const int columns = values.size() / rows;
  const auto memory = allocate((rows / kTaskRows + 1) * kernels.task_bytes(format, columns));
  const Matrix matrix = Matrix::quantized_at(kernels, format, rows, columns, {}, memory);
  for (int row = 0; row < rows; ++row)
    for (int first = 0; first < columns; first += kAffineGroup) {
      Numbers part(&values[row * columns + first], values.data() + row * columns + std::min(columns, first + 32));
      part.resize(kAffineGroup);
      matrix.panels().put(row, first / kAffineGroup, group_of(part, format));
    }
  return matrix;
}

}  // namespace

std::mt19937 rng;

bool add_test(const char* name, Test test) { return tests().emplace(name, test).second; }

void fail(const char* file, int line, const char* condition) {
  if (++failures < 30) std::printf("\n  FAILED %s:%d: %s\n", file, line, condition);
}

bool is_refused(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

bool have_same_bits(const Numbers& a, const Numbers& b) {
  return a.size() == b.size() && memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

double distance(const Numbers& found, const Numbers& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    error += std::pow(found.at(i) - expected[i], 2), size += std::pow(expected[i], 2);
  return std::sqrt(error / size);
}

Numbers random_numbers(size_t count, float size) {
  Numbers values(count);
  for (float& value : values) {
    value = std::bit_cast<float>(std::bit_cast<uint32_t>(std::normal_distribution<float>(0, size)(rng)) & 0xffff0000);
    if (std::abs(value) < 1e-4) value = 0;
  }
  return values;
}

Matrix matrix_of(const Kernels& kernels, const Numbers& values, int rows, Format format, const Numbers& scales) {
  if (is_affine(format)) return affine_of(kernels, values, rows, format);
  if (format == Format::int8 || format == Format::int4) {
    const Matrix original = matrix_of(kernels, values, rows, Format::bf16);
    const Vector divisors = scales.empty() ? Vector() : vector_of(scales, Format::f32);
    return original.quantized(format, divisors, allocate(original.bytes_in(format)), 2);
  }
  const auto memory = bytes_for(values, format);
  const int columns = values.size() / rows;
  const Matrix matrix(kernels, {memory.get(), format, rows, columns}, memory, columns);
  return matrix.is_dense() ? matrix : matrix.dense(allocate(matrix.bytes()), 2);
}

Vector vector_of(const Numbers& values, Format format) {
  const auto memory = bytes_for(values, format);
  return {{memory.get(), format, int(values.size())}, memory};
}

}  // namespace tidar

int main() {
  using namespace tidar;
  for (const Kernels* kernels : available_kernels()) {
    const int before = failures;
    for (const auto& [name, test] : tests()) rng.seed(0), test(*kernels);
    std::printf("%s: %zu tests, %d failed checks\n", kernels->name, tests().size(), failures - before);
  }
  return failures > 0;
}
