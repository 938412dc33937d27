// A model, described by data.
#pragma once

#include <map>
#include <vector>

#include "sublayers.h"

namespace tidar {

// What a block's guesses are read with. None of it can change the text, so it may be coarse.
struct Guessing {
  Projection rough_head;  // Finds the tokens worth a look. It may have only the first rows of the output layer.
  Matrix head_rows;       // The output layer as the model has it, for the logits of those.
  Projection mix, out;    // The previous-token head, if there is one.
};

// Gemma 4 gives each layer an input of its own, of the norm's width. Side by side, a slot's are
// `(norm(projection(embedding) * projection_scale) + table[token] * token_scale) * scale`. A mask has no line there.
struct LayerInputs {
  Matrix table;
  Projection projection;
  Norm norm;
  float token_scale = 1, projection_scale = 1, scale = 1;
};

struct Description {
  Matrix embeddings, mask_embeddings;
  // A token's embedding is multiplied by `token_scale`. Then every slot's is, by `input_scale`.
  float token_scale = 1, input_scale = 1;
  Matrix positions;  // Learned ones, if any, which are added to that.
  LayerInputs layer_inputs;
  std::vector<Sublayer> sublayers;
  Norm norm;
  Projection head;
  float logit_scale = 1, logit_cap = 0;
  Guessing guessing;  // A model that never guesses needs none.
  Format cache_format = Format::f32;
  int mask_limit = 0;  // The first position that no mask may take.
};

// The sizes of one layer of a KV cache.
struct KvShape {
  int heads, width;
  bool operator==(const KvShape&) const = default;
};

// Those of what a convolutional or recurrent sublayer, a mixer, remembers. See `MixerState`.
struct MixerShape {
  int history, line, strips, strip_rows;
  bool operator==(const MixerShape&) const = default;
};

struct Model : Description {
  // Throws unless all sizes agree. The code that runs a model relies on this.
  explicit Model(Description description);

  // Returns a model with the same weights, and with further LoRAs for some of its projections. Those are counted so:
  // `in` and `out` of each sublayer, then the head, and then that of the layers' inputs.
  Model with_loras(const std::map<size_t, std::vector<Lora>>& loras) const;

  int width() const { return embeddings.columns(); }
  int vocabulary() const { return embeddings.rows(); }
  int block_size() const { return mask_embeddings.rows(); }
  // Returns the bytes of weights that a step of one token reads.
  size_t bytes() const;
  // Does nothing but read those.
  void read_weights(ThreadPool& pool) const;

  const Kernels* kernels;
  std::vector<KvShape> kv_shapes;
  std::vector<MixerShape> mixer_shapes;
  std::vector<int> mixers;  // For each sublayer, how many of those before it are mixers.

 private:
  void add(const Sublayer& sublayer);
};

}  // namespace tidar
