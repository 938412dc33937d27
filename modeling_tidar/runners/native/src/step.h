// One forward of a model, over the slots of several rows.
#pragma once

#include <vector>

#include "slots.h"

namespace tidar {

// The cosines and sines of rotary positions: `pairs` of each for every position.
struct Angles {
  const float *cosines, *sines;
  int positions, pairs;
};

// The working memory of steps. It serves one step at a time.
struct Workspace {
  Projector projector;
  Buffer<float> hidden, wide, narrow, attended, scratch;
};

// Writes a line of logits for each of `count` final hidden states.
void compute_logits(const Model&, ThreadPool&, Projector&, int count, const Projector::Source& states, float* logits);

class Step {
 public:
  // Checks its arguments, which must outlive it, and makes room in the rows' caches.
  Step(const Model& model, const std::vector<Part>& parts, const std::vector<Angles>& angles, Workspace& workspace);

  const Slots& slots() const { return slots_; }

  // Writes the logits of the wanted tokens and the final hidden states of the masks, both part after part.
  // Returns for each part whether all of its slots stayed finite.
  std::vector<bool> run(ThreadPool& pool, float* logits, float* mask_states);

  // Returns the final hidden state of a wanted token, after `run`.
  const float* state(int line) const { return hidden_ + slots_.wanted()[line] * width_; }

 private:
  // A run of a part's slots, or of its queries, for one head of keys and values.
  struct Run {
    int part, head, first, count;
  };

  std::vector<Run> runs_of(int per_slot, int longest) const;
  void embed(int slot);
  const float* advance(int slot, const Branch* finished, const Norm& next, float* to);
  void normalize(const Norm& norm, const float* from, int count, float* to) const;
  void store_entries(int layer, const Run& run);
  void attend(int layer, const Run& run, float* scratch);

  const Model& model_;
  const Kernels& kernels_;
  const std::vector<Part>& parts_;
  const std::vector<Angles>& angles_;
  const Slots slots_;
  Workspace& workspace_;
  // A line for each slot: the residual stream, the outputs of a branch's `in` and `out`, and that of attention.
  float *hidden_, *wide_, *narrow_, *attended_;
  size_t width_, scratch_stride_ = 0;
};

}  // namespace tidar
