// The sublayers that a model is a list of. The families differ only in these values.
#pragma once

#include <variant>
#include <vector>

#include "projection.h"

namespace tidar {

// Normalizes each `width` values by themselves, multiplies them by `gain + offset`, and adds `bias`.
// A gain or a bias that is shorter than the values repeats. With a width of 0 there is no norm.
struct Norm {
  int width = 0;
  Vector gain, bias;
  float offset = 0, epsilon = 0;
  bool centers = false;  // Whether it first takes the mean away, as a layer norm does and an RMS norm does not.

  explicit operator bool() const { return width; }
  bool fits(int count) const;
  // Takes `count` values, which start at index `first` of all. It may write where it reads.
  void apply(const Kernels& kernels, const float* from, int count, float* to, int first = 0) const;
};

// Where the heads of one kind lie among the outputs of a projection. With a stride of 0 there are none.
struct Heads {
  int first = 0, stride = 0;

  explicit operator bool() const { return stride; }
  int at(int head) const { return first + head * stride; }
};

struct Attention {
  int heads = 0, kv_heads = 0, head_width = 0;
  // Without keys and values, it reads those of an earlier sublayer. The sigmoids of the gates multiply its output.
  Heads queries, keys, values, gates;
  int kv_layer = 0;  // Its layer of the KV cache.
  Norm query_norm, key_norm, value_norm;
  int rotary = -1;                // Which table of angles it uses, or -1 for none.
  bool turns_neighbours = false;  // Whether a pair is two neighbours, or one value from each half.
  int window = 0;                 // How many positions a token sees, with its own. 0 means all.
  bool sees_ahead = false;        // Whether a token also sees the later ones of its part, which must then be a chain.
  bool sees_spans = false;        // Whether the tokens of a span that sees itself do so here.
  float scale = 1, cap = 0;
  Vector sinks;  // For each head, the score of one more key, whose value is 0.
  // A query is multiplied by `1 + heat * log(1 + floor(position / heat_period))`.
  float heat = 0;
  int heat_period = 1;
};

// The outputs of `in` get the activation. If there are twice as many as `out` takes, the second half multiplies the
// first. The sigmoid of one more after those multiplies the result.
struct Mlp {
  Activation activation;
  int layer_input = -1;  // If not negative, this one of a slot's `LayerInputs` does the multiplying.
};

struct Expert {
  Projection in, out;
};

// The sublayer's `in` is the router, and it has no `out`. Each expert is a gated MLP.
struct Experts {
  std::vector<Expert> experts;
  Activation activation;
  // Whether `in` gives a gate and what it multiplies in turn. Otherwise all gates come first.
  bool is_interleaved = false;
  int top_k = 0;
  Norm router_norm;           // If there is one, the router has this in place of the sublayer's.
  bool is_sigmoid = false;    // Whether an expert's score is the sigmoid of its logit, or its share in their softmax.
  Vector choice_bias;         // Added to the scores to choose experts, and not to weigh them.
  bool renormalizes = false;  // Whether the chosen scores are divided by their sum plus `epsilon`.
  float epsilon = 0;
  std::vector<float> factors;  // What each expert's weight is multiplied by in the end.
};

// A causal convolution of each channel by itself.
struct Convolution {
  int channels = 0;
  Vector taps;  // In float32, a line of channels for each input, from the oldest to the slot's own.
  Vector bias;

  int history() const { return taps.size / channels - 1; }
};

// LFM2's mixer. `in` gives B, C and x, and `out` takes `C * convolution(B * x)`.
struct ShortConv : Convolution {};

// A convolution with SiLU gives queries, keys and values. Each head has a matrix as its state. For each token that
// decays, gains `key * update`, and is read by the query.
struct Recurrence : Convolution {
  int heads = 0, key_heads = 0, key_width = 0, value_width = 0;
  // For each head. The state decays by `exp(-exp(log_rate) * time)`, where `time = softplus(input + time_bias)`.
  std::vector<float> log_rates, time_biases;
  Norm norm;

  int keys() const { return key_heads * key_width; }
  int values() const { return heads * value_width; }
};

// `in` gives queries, keys, values, gates, strengths and times. The update is what the state lacks of the value.
struct DeltaNet : Recurrence {};

// `in` gives gates, values, keys, queries and times. The update is the value, times the time.
struct Mamba2 : Recurrence {
  std::vector<float> skips;  // How much of its value a head adds to its output.
};

// A norm, a projection, the work between, another projection and another norm. Either norm may be missing.
struct Sublayer {
  Norm before;
  Projection in;
  std::variant<Mlp, Experts, Attention, ShortConv, DeltaNet, Mamba2> work;
  Projection out;
  Norm after;
  // A parallel sublayer reads the same residual stream as the one before it, and adds that one's output to its own.
  bool is_parallel = false;
  // Unless the next is parallel, the stream becomes `(stream + joint(output) * scale) * stream_scale`.
  Norm joint;
  float scale = 1, stream_scale = 1;

  // Throws unless all sizes agree, in a model of this width.
  void check(const Kernels& kernels, int width) const;
};

}  // namespace tidar
