#include "harness.h"

#include <bit>
#include <cstdio>
#include <map>
#include <stdexcept>

#include "buffer.h"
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

// Rounds each group to levels that are evenly spaced around 0.
Matrix affine_of(const Kernels& kernels, const Numbers& values, int rows, Format format) {
  const int columns = values.size() / rows, zero = format == Format::affine4 ? 8 : format == Format::split6 ? 32 : 128;
  const auto memory = allocate((rows / kTaskRows + 1) * kernels.task_bytes(format, columns));
  const Matrix matrix = Matrix::quantized_at(kernels, format, rows, columns, {}, memory);
  for (int row = 0; row < rows; ++row)
    for (int first = 0; first < columns; first += kAffineGroup) {
      Numbers part(&values[row * columns + first], values.data() + row * columns + std::min(columns, first + 32));
      part.resize(kAffineGroup);
      float size = 1e-3;
      for (float value : part) size = std::max(size, std::abs(value));
      Group group{{}, {f16_of(size / (zero - 1))}};
      const float scale = float_of(group.numbers[0]);
      group.numbers[1] = f16_of(format == Format::split6 ? -scale : -zero * scale);
      for (int i = 0; i < kAffineGroup; ++i) {
        const int level = zero + std::lround(part[i] / (format == Format::split6 && i >= 16 ? -scale : scale));
        group.levels[zero == 8 ? i / 8 * 4 + i % 4 : i] |= level << (zero == 8 ? i & 4 : 0);
      }
      matrix.panels().put(row, first / kAffineGroup, group);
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
