#include "sublayers.h"

#include <algorithm>

#include "checks.h"

namespace tidar {
namespace {

bool fits(const Vector& vector, int size) { return !vector.data || vector.size == size; }

// Checks one kind of work, and returns how many numbers it gives the sublayer's `out`.
struct Checker {
  const Kernels& kernels;
  int width, outputs;  // Of the model, and of the sublayer's `in`.
  const Projection& out;

  int operator()(const Attention& attention) const {
    const int heads = attention.heads, kv_heads = attention.kv_heads, size = attention.head_width;
    require(kv_heads > 0 && heads >= kv_heads && heads % kv_heads == 0 && size > 0, "The numbers of heads do not fit.");
    const int queries = checked_size(size_t(heads) * size);
    const auto lie_inside = [&](const Heads& some, int count, const Norm& norm) {
      return some.first >= 0 && some.stride >= size &&
             some.first + size_t(count - 1) * some.stride + size <= size_t(outputs) && norm.fits(count * size) &&
             (!norm || norm.width == size || (some.stride == size && norm.width == count * size));
    };
    require(lie_inside(attention.queries, heads, attention.query_norm) &&
                (!attention.gates || lie_inside(attention.gates, heads, {})) &&
                (!attention.keys || (lie_inside(attention.keys, kv_heads, attention.key_norm) &&
                                     lie_inside(attention.values, kv_heads, attention.value_norm))) &&
                attention.value_norm.width <= size && fits(attention.sinks, heads),
            "An attention layer has the wrong sizes.");
    require(attention.window >= 0 && attention.rotary >= -1 && attention.heat_period > 0,
            "A layer's window, rotary table or period is negative.");
    return queries;
  }

  int operator()(const Mlp& mlp) const {
    const int inner = out ? out.inputs() : 0;
    require((out && outputs == inner) || (out && mlp.layer_input < 0 && outputs / 2 == inner),
            "An MLP has the wrong sizes.");
    return inner;
  }

  int operator()(const Experts& experts) const {
    require(experts.experts.size() == size_t(outputs) && experts.factors.size() == size_t(outputs) &&
                experts.top_k > 0 && experts.top_k <= outputs && fits(experts.choice_bias, outputs) &&
                experts.router_norm.fits(width),
            "A router does not fit its experts.");
    for (const auto& [first, second] : experts.experts)
      require(first.outputs() == experts.experts[0].in.outputs() && first.outputs() % 2 == 0 &&
                  first.fits(kernels, width, first.outputs()) && second.fits(kernels, first.outputs() / 2, width),
              "An expert has the wrong sizes.");
    return 0;
  }

  int operator()(const ShortConv& conv) const {
    check_convolution(conv, outputs / 3);
    return conv.channels;
  }

  int operator()(const DeltaNet& net) const { return check(net, 2); }

  int operator()(const Mamba2& mamba) const {
    require(mamba.skips.size() == size_t(mamba.heads), "Each head needs a skip.");
    return check(mamba, 1);
  }

  void check_convolution(const Convolution& conv, int channels) const {
    require(channels > 0 && conv.channels == channels && conv.taps.data && conv.taps.format == Format::f32 &&
                conv.taps.size % channels == 0 && fits(conv.bias, channels),
            "A convolution has the wrong sizes.");
  }

  int check(const Recurrence& layer, int scalars) const {
    require(layer.key_heads > 0 && layer.heads > 0 && layer.heads % layer.key_heads == 0 && layer.key_width > 0 &&
                layer.value_width > 0,
            "The numbers of heads do not fit.");
    checked_size(size_t(layer.heads) * checked_size(size_t(layer.key_width) * layer.value_width));
    check_convolution(layer, 2 * layer.keys() + layer.values());
    require(outputs == layer.channels + layer.values() + scalars * layer.heads && layer.norm.fits(layer.values()) &&
                layer.log_rates.size() == size_t(layer.heads) && layer.time_biases.size() == size_t(layer.heads),
            "A recurrent layer has the wrong sizes.");
    return layer.values();
  }
};

}  // namespace

bool Norm::fits(int count) const {
  const auto repeats = [&](const Vector& vector) { return !vector.data || vector.size % width == 0; };
  return !width || (width > 0 && count % width == 0 && repeats(gain) && repeats(bias));
}

void Norm::apply(const Kernels& kernels, const float* from, int count, float* to, int first) const {
  if (!width && from != to) std::copy_n(from, count, to);
  for (int at = 0; width && at < count; at += width) {
    const auto part_of = [&](const Vector& all) {
      return Values{all.data ? all.data + (first + at) % all.size * bytes_of(all.format) : nullptr, all.format};
    };
    kernels.normalize(from + at, width, {part_of(gain), part_of(bias), offset, epsilon, centers}, to + at);
  }
}

void Sublayer::check(const Kernels& kernels, int width) const {
  require(before.fits(width) && after.fits(width) && joint.fits(width), "A norm does not fit the model.");
  require(in.fits(kernels, width, in.outputs()), "A sublayer does not take the model's width.");
  const int inner = std::visit(Checker{kernels, width, in.outputs(), out}, work);
  require(!inner || out.fits(kernels, inner, width), "A sublayer does not give the model's width.");
}

}  // namespace tidar
