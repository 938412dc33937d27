// Norms, activations and the like, for one slot.
#pragma once

#include "operations.h"

namespace tidar {
namespace {

// e to a power of at most 0. Results under 1e-30 are 0, which keeps slow subnormal numbers out of later products.
TIDAR_INLINE Floats exponential(Floats power) {
  const Floats twos = rounded(power * 1.44269504f);
  const Floats rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), power));
  Floats series = splat(1.0f / 720);
  for (float factor : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fused(series, rest, splat(factor));
  return power < -69.0f ? Floats{} : series * Floats((as_integers(twos) + 127) << 23);
}

TIDAR_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return (x < 0.0f ? small : splat(1)) / (1.0f + small);
}

TIDAR_INLINE Floats hyperbolic_tangent(Floats x) {
  // Near 0, the subtraction would lose most digits.
  const Floats square = x * x;
  Floats series = splat(62.0f / 2835);
  for (float factor : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fused(series, square, splat(factor));
  return square < 0.0625f ? x * series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

void widen(const Values& values, size_t first, int count, float* to) {
  if (values.format == Format::f32) {
    memcpy(to, values.data + 4 * first, count * sizeof(float));
  } else if (values.format != Format::f16) {
    const char* from = values.data + 2 * first;
    for (int i = 0; i < count; ++i) store(to + i, uint32_t(load<uint16_t>(from + 2 * i)) << 16);
  } else {
    for (int i = 0; i < count; i += 4) {
      char four[8] = {};
      memcpy(four, values.data + 2 * (first + i), 2 * lesser(4, count - i));
      const Floats wide = repeated_f16(four);
      store_some(to + i, load<Piece>(&wide), count - i);
    }
  }
}

// The share of a normal distribution below `x`, to 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
TIDAR_INLINE Floats normal_share(Floats x) {
  const Floats size = magnitude(x) * 0.707106781f, t = 1.0f / fused(size, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  for (float factor : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = fused(series, t, splat(factor));
  const Floats tail = 0.5f * series * t * exponential(-size * size);
  return x < 0.0f ? tail : 1.0f - tail;
}

void normalize(const float* from, int count, const Normalization& norm, float* to) {
  if (norm.centers) {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes) sums += load_some(from + i, count - i);
    const float mean = sum_of(sums) / count;
    for (int i = 0; i < count; ++i) to[i] = from[i] - mean;
    from = to;
  }
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load_some(from + i, count - i);
    squares = fused(values, values, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / count + norm.epsilon), offset = norm.offset;
  constexpr int kChunk = 256;
  float gains[kChunk] = {}, biases[kChunk];
  for (int first = 0; first < count; first += kChunk) {
    const int size = lesser(kChunk, count - first);
    if (norm.gain.data) widen(norm.gain, first, size, gains);
    for (int i = 0; i < size; ++i) to[first + i] = from[first + i] * factor * (gains[i] + offset);
    if (!norm.bias.data) continue;
    widen(norm.bias, first, size, biases);
    for (int i = 0; i < size; ++i) to[first + i] += biases[i];
  }
}

void add(const float* from, int count, float scale, float* to) {
  for (int i = 0; i < count; ++i) to[i] += from[i] * scale;
}

void add_products(const float* from, const float* factors, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] += from[i] * factors[i];
}

// Writes `function(value, factor)` for each value. Without `factors`, each is 1.
template <class Function>
TIDAR_INLINE void apply(const float* from, const float* factors, int count, float* to, Function function) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(to + i, function(load<Floats>(from + i), factors ? load<Floats>(factors + i) : splat(1)));
  if (const int left = count - i)
    store_some(to + i, function(load_some(from + i, left), factors ? load_some(factors + i, left) : splat(1)), left);
}

// The activation, times `factors` if there are any.
void activate(const float* from, const float* factors, int count, const Activation& activation, float* to) {
  const auto times_factors = [&](auto function) {
    apply(from, factors, count, to, [&](Floats x, Floats factor) { return function(x) * factor; });
  };
  switch (activation.kind) {
    case Activation::identity: return times_factors([](Floats x) { return x; });
    case Activation::silu: return times_factors([](Floats x) { return x * sigmoid(x); });
    case Activation::gelu: return times_factors([](Floats x) { return x * normal_share(x); });
    case Activation::gelu_tanh:
      return times_factors([](Floats x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); });
    case Activation::relu: return times_factors([](Floats x) { return larger(x, Floats{}); });
    case Activation::relu_squared: return times_factors([](Floats x) { return x * larger(x, Floats{}); });
    case Activation::sigmoid: return times_factors([](Floats x) { return sigmoid(x); });
    case Activation::clamped:
      return apply(from, factors, count, to,
                   [limit = splat(activation.limit), alpha = activation.alpha](Floats x, Floats factor) {
                     x = smaller(x, limit);
                     return x * sigmoid(alpha * x) * (larger(smaller(factor, limit), -limit) + 1.0f);
                   });
  }
}

// Turns each pair of values by its angle: `2 * i` and `2 * i + 1`, or else `i` and `i + pairs`.
void rotate(float* values, const float* cosines, const float* sines, int pairs, bool turns_neighbours) {
  const auto turn = [&](int pair, float& a, float& b) {
    const float x = a, y = b;
    a = x * cosines[pair] - y * sines[pair], b = y * cosines[pair] + x * sines[pair];
  };
  if (turns_neighbours)
    for (int i = 0; i < pairs; ++i) turn(i, values[2 * i], values[2 * i + 1]);
  else
    for (int i = 0; i < pairs; ++i) turn(i, values[i], values[i + pairs]);
}

// Multiplies by `factor`. Then, unless `cap` is 0, bends the values so that they stay within it.
void scale(float* values, int count, float factor, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = load_some(values + i, count - i) * factor;
    store_some(values + i, cap ? hyperbolic_tangent(scaled / cap) * cap : scaled, count - i);
  }
}

// Returns the index of the first NaN, or else of the first of the largest values, as `torch.argmax` does.
int likeliest(const float* values, int count) {
  constexpr int kChunk = 32 * kLanes;
  const auto wins = [](float value, float best) { return best == best && !(value <= best); };
  int best = 0;
  for (int first = 0; first < count; first += kChunk) {
    const int end = lesser(first + kChunk, count);
    if (end - first == kChunk) {
      Integers is_beaten{};
      for (int i = first; i < end; i += kLanes) is_beaten |= ~(load<Floats>(values + i) <= values[best]);
      if (!largest_of(Floats(is_beaten & 0x3f800000))) continue;
    }
    for (int i = first; i < end; ++i) best = wins(values[i], values[best]) ? i : best;
  }
  return best;
}

// Deals `count` values out to `groups` groups in turn, and keeps the largest of each. There are at least `groups`.
void maxima(const float* __restrict from, int count, int groups, float* __restrict to) {
  memcpy(to, from, groups * sizeof(float));
  for (int first = groups; first < count; first += groups)
    for (int i = 0, size = lesser(groups, count - first); i < size; ++i)
      to[i] = from[first + i] > to[i] ? from[first + i] : to[i];
}

}  // namespace
}  // namespace tidar
