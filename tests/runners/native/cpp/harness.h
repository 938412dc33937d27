// What the C++ tests share. Each test runs once for each instruction set that the machine has.
#pragma once

#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "matrix.h"

namespace tidar {

using Numbers = std::vector<float>;
using Test = void (*)(const Kernels&);

bool add_test(const char* name, Test test);
void fail(const char* file, int line, const char* condition);
extern std::mt19937 rng;

#define TEST(name)                                    \
  void name(const Kernels&);                          \
  const bool name##_is_added = add_test(#name, name); \
  void name([[maybe_unused]] const Kernels& kernels)

#define EXPECT(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))

bool is_refused(const std::function<void()>& call);
bool have_same_bits(const Numbers& a, const Numbers& b);
// Returns the size of the difference, over that of `expected`.
double distance(const Numbers& found, const Numbers& expected);

// Returns normal numbers which float16 and bfloat16 both hold exactly.
Numbers random_numbers(size_t count, float size = 1);
// These two hold `values` in memory of the exact size, so that the sanitizer sees any read past its end.
Matrix matrix_of(const Kernels& kernels, const Numbers& values, int rows, Format format, const Numbers& scales = {});
Vector vector_of(const Numbers& values, Format format);

}  // namespace tidar
