// A model, described by data. The families differ only in these values.
#pragma once

#include <vector>

#include "projection.h"

namespace tidar {

// An RMS norm, which multiplies by `gain + offset`. Without a gain there is no norm.
struct Norm {
  Vector gain;
  float offset = 0, epsilon = 0;

  explicit operator bool() const { return gain.data; }
};

// Attention or the feed-forward network: a norm, a projection, the work between, a projection, and maybe another norm.
struct Branch {
  Norm before;
  Projection in, out;
  Norm after;
};

struct Layer {
  Branch attention;     // `in` gives the queries, the keys and the values.
  Branch feed_forward;  // `in` gives the gates, and then what they multiply.
  Norm query_norm, key_norm;
  int rotary = -1;  // Which table of angles it uses, or -1 for none.
  int window = 0;   // How many positions a token sees, with its own. 0 means all.
  float scale = 1, cap = 0;
};

// What a block's guesses are read with. None of it can change the text, so it may be coarse.
struct Guessing {
  Projection rough_head;  // Finds the tokens worth a look. It may have only the first rows of the output layer.
  Matrix head_rows;       // The output layer in floating point, for the logits of those.
  Projection mix, out;    // The previous-token head, if there is one.
};

struct Settings {
  int heads = 0, kv_heads = 0, head_width = 0;
  Format cache_format = Format::f32;
  bool is_gelu = false;
  // A token's embedding is multiplied by `token_scale`. Then every slot's is, by `input_scale`.
  float token_scale = 1, input_scale = 1, branch_scale = 1, logit_scale = 1, logit_cap = 0;
  int mask_limit = 0;  // The first position that no mask may take.
};

struct Model : Settings {
  const Kernels* kernels = nullptr;
  Matrix embeddings, mask_embeddings;
  std::vector<Layer> layers;
  Norm norm;
  Projection head;
  Guessing guessing;

  int width() const { return embeddings.columns(); }
  int vocabulary() const { return embeddings.rows(); }
  int block_size() const { return mask_embeddings.rows(); }
  // Returns the bytes of weights that a step without masks reads.
  size_t bytes() const;
  // Does nothing but read those.
  void read_weights(ThreadPool& pool) const;
  // Throws unless all sizes agree. The code that runs a model relies on this.
  void check() const;
};

}  // namespace tidar
