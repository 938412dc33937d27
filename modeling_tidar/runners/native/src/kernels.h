// The arithmetic of a step. `kernels.cpp` is compiled once for each instruction set, and gives one table each time.
//
// Every kernel keeps one promise: the order of a slot's sums depends on nothing but that slot. So neither the other
// slots of a step nor the number of threads can change a bit of its result.
#pragma once

#include <cstddef>

#include "formats.h"

namespace tidar {

// A product is split into tasks of this many rows of its matrix.
constexpr int kTaskRows = 32;
// A page of a cache holds so many entries. The room that it gives an entry of one head is a multiple of the second.
constexpr int kPageEntries = 64, kHeadGrain = 32;
constexpr int kMostQueries = 48;
// The matrix of a recurrent head is kept in strips of this many columns, each of which fits into the first cache.
constexpr int kStripColumns = 64;

// Numbers in f32, f16 or bf16. `data` may be null, for a bias or a norm that is not there.
struct Values {
  const char* data = nullptr;
  Format format = Format::f32;
  int size = 0;
};

// The weights of a linear layer. Floating-point ones lie row by row, each filled up with zeros to a multiple of 8.
struct Weights {
  const char* data = nullptr;
  Format format = Format::f32;
  int rows = 0, columns = 0;
};

// The inputs of a product, for all of its slots, as `Kernels::pack` writes them for weights in `format`.
struct Inputs {
  char* data = nullptr;
  Format format = Format::f32;
  int slots = 0, columns = 0;
  const float* scales = nullptr;  // If any, what quantized weights were divided by, column by column.
};

// Where a product puts its results: that of a slot and a row at `data[slot * stride + row]`.
struct Outputs {
  float* data;
  size_t stride;
  bool adds;
};

// Memory that a thread will read next.
struct Ahead {
  const char* data = nullptr;
  size_t bytes = 0;
};

// A second product, for the same rows and the first few slots, which is added to the first.
struct Update {
  Weights weights;
  Inputs inputs;
  Ahead ahead;
};

// See `Norm`.
struct Normalization {
  Values gain, bias;
  float offset = 1, epsilon = 0;
  bool centers = false;
};

struct Activation {
  // `clamped` is gpt-oss's: `x * sigmoid(alpha * x)` times its factor plus 1, where both are first kept within `limit`.
  enum Kind { identity, silu, gelu, gelu_tanh, relu, relu_squared, sigmoid, clamped } kind = identity;
  float alpha = 0, limit = 0;
};

// One token, for one strip of a recurrent head. The strip `from` decays and gains `key * update`, and so becomes `to`,
// which may be the same. Without a `value` the update is given, and there is no query and no output.
struct StripStep {
  const float* from;
  float* to;
  int rows, columns;
  const float* key;
  float* update;
  float decay;
  const float *value = nullptr, *query = nullptr;
  float* output = nullptr;
  // The update is the value, less what the key reads from the decayed strip if it `corrects`, times `strength`.
  float strength = 0;
  bool corrects = false;
};

// The keys and values of one head in one layer of a row's cache.
struct Entries {
  char* const* pages;  // Where its keys start in each page. Its values start `keys_bytes` later.
  size_t keys_bytes;
  Format format;  // f32 or bf16
  int width;
};

// What a slot attends to: a list of entries in the order of their positions, from the one at index `first` on.
// The list starts with the entries 0 to `shared - 1`, and goes on with `extras`, which rise.
struct Sight {
  int first, shared, extra_count;
  const int* extras;
};

struct Query {
  const float* query;
  float* output;
  Sight sight;
  float sink = -__builtin_inff();
};

// How many queries attention computes at once, and the most that it takes for one read of the entries.
struct QueryCounts {
  int tile, most;
};

// Copies one grain of packed slots, in the order that `multiply` reads. `to` has room for all of `inputs`.
using Arrange = void (*)(const Inputs& inputs, int grain, char* to);

struct Kernels {
  const char* name;
  // What decides how quantized weights lie.
  int lanes;
  bool has_signed_bytes;

  // Products. `slot_grain` slots cost what one costs. `multiply` computes the task that starts at `first_row`, and
  // meanwhile brings what lies ahead into the CPU's cache. Packed inputs must first be arranged, unless a format's
  // `arranger` is null.
  int (*slot_grain)(Format);
  size_t (*input_bytes)(Format, int slots, int columns);
  void (*pack)(const float* values, int slot, const Inputs&);
  Arrange (*arranger)(Format);
  void (*multiply)(const Weights&, int first_row, const Inputs&, const Outputs&, const Ahead&, const Update&);
  // Adds a task of a product in float32, whose floating-point weights have few columns. `inputs` has a plain line for
  // each slot, and `outputs` starts at the task's first row.
  void (*add_narrow)(const Weights&, int first_row, const float* inputs, int slots, float* outputs, size_t stride);

  // Quantized weights lie task by task. `quantize` writes the `task_bytes` of the task that starts at `first_row`.
  size_t (*task_bytes)(Format, int columns);
  void (*quantize)(const Weights&, int first_row, const float* scales, Format, char* to);

  // For one slot. `normalize` and `activate` may write where they read.
  void (*widen)(const Values&, size_t first, int count, float* to);
  void (*normalize)(const float* from, int count, const Normalization&, float* to);
  void (*add)(const float* from, int count, float scale, float* to);
  void (*activate)(const float* from, const float* factors, int count, const Activation&, float* to);
  void (*add_products)(const float* from, const float* factors, int count, float* to);
  void (*recur)(const StripStep&);
  void (*rotate)(float* values, const float* cosines, const float* sines, int pairs, bool turns_neighbours);
  void (*scale)(float* values, int count, float factor, float cap);
  int (*likeliest)(const float* values, int count);
  void (*maxima)(const float* from, int count, int groups, float* to);

  // Attention. `scratch` holds a line of `stride` floats for each of the most `queries`. A line needs `scratch_floats`,
  // where the queries see up to so many `entries`, and share all but the last `fresh` ones.
  QueryCounts (*queries)(Format);
  size_t (*scratch_floats)(Format, int width, int entries, int fresh);
  void (*put_entry)(const Entries&, int index, const float* key, const float* value);
  void (*get_entry)(const Entries&, int index, float* key, float* value);
  void (*attend)(const Entries&, const Query*, int count, float scale, float cap, float* scratch, size_t stride);
};

}  // namespace tidar
