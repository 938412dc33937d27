// One forward of a model, over the slots of several rows.
#pragma once

#include <span>
#include <vector>

#include "slots.h"

namespace tidar {

// Asks for each token's residual stream after so many sublayers, side by side. After all, it has had the last norm.
struct Taps {
  std::vector<int> after;
  float* to = nullptr;
};

// The working memory of steps. It serves one step at a time.
struct Workspace {
  Projector projector;
  Buffer<float> hidden, layer_inputs, wide, inner, narrow, held, mixed, lines, scratch;
};

// Writes a line of logits for each of `count` final hidden states.
void compute_logits(const Model&, ThreadPool&, Projector&, int count, const Projector::Source& states, float* logits);

// Writes a line of outputs for each of `count` inputs of one expert. `next` is what will be read after it, if known.
void run_expert(const Experts&, int expert, ThreadPool&, Workspace&, int count, const Projector::Source& inputs,
                float* outputs, const Projection* next = nullptr);

class Step {
 public:
  // Checks its arguments, which must outlive it, and makes room in the rows' caches.
  Step(const Model& model, const std::vector<Part>& parts, const std::vector<Angles>& angles, Workspace& workspace);

  const Slots& slots() const { return slots_; }

  // Writes the logits of the wanted tokens and the final hidden states of the masks, both part after part.
  // Returns for each part whether all of its slots stayed finite.
  std::vector<bool> run(ThreadPool& pool, float* logits, float* mask_states, const Taps& taps = {});

  // The three stages of `run`. Between them, the residual stream may be read or changed.
  void embed(ThreadPool& pool);
  void run_sublayers(ThreadPool& pool, int first, int end);
  std::vector<bool> finish(ThreadPool& pool, float* logits, float* mask_states);
  std::span<float> stream() const { return {hidden_, slots_.size() * width_}; }

  // Returns the final hidden state of a wanted token, after `run`.
  const float* state(int line) const { return hidden_ + slots_.wanted()[line] * width_; }

 private:
  // A run of a part's slots, or of its queries, for one head of keys and values.
  struct Run {
    int part, head, first, count;
  };
  // Where a recurrent layer finds its inputs: in the outputs of `in`, and in those of the convolution.
  struct Places {
    int channels, times, strengths, queries, keys, values;
  };

  // In step.cpp. Each kind of work starts with `project_in`, which fills `wide_`, and ends by filling `narrow_`.
  void embed(int slot);
  void add_output(int slot);
  const float* input(int slot, float* room);
  void project_in();
  void project_out(const Projector::Source& source);
  const Projection& next_weights() const;
  float* wide(int slot) const { return wide_ + size_t(slot) * sublayer_->in.outputs(); }
  float* inner(int slot) const { return inner_ + size_t(slot) * sublayer_->out.inputs(); }

  // In attention.cpp.
  void run(const Attention& attention);
  std::vector<Run> runs_of(int heads, int per_slot, int longest) const;
  std::vector<Run> query_runs_of(const Attention& attention) const;
  void store_entries(const Attention& attention, const Run& run);
  void attend(const Attention& attention, const Run& run, float* scratch, size_t stride);

  // In feed_forward.cpp.
  void run(const Mlp& mlp);
  void run(const Experts& experts);

  // In mixers.cpp.
  void run(const ShortConv& conv);
  void run(const DeltaNet& net);
  void run(const Mamba2& mamba);
  void convolve(const Convolution& conv, const std::function<void(int slot, float* line)>& write_inputs,
                const std::function<void(int slot, float* outputs)>& finish);
  void scan(const Recurrence& layer, const Places& places);
  void write_logs();
  int mixer() const { return model_.mixers[sublayer_ - model_.sublayers.data()]; }
  float* line(int slot) const { return workspace_.lines.data() + size_t(slot) * model_.mixer_shapes[mixer()].line; }

  const Model& model_;
  const Kernels& kernels_;
  const std::vector<Part>& parts_;
  const Slots slots_;
  std::vector<Angles> slot_angles_;  // For each table, the line of each slot.
  Workspace& workspace_;
  const size_t width_;
  ThreadPool* pool_ = nullptr;
  // The sublayer that runs, and the one whose output in `narrow_` has yet to be added to the residual stream.
  const Sublayer *sublayer_ = nullptr, *finished_ = nullptr;
  // A line for each slot: the residual stream, the outputs of a sublayer's `in`, what its work gives `out`, the outputs
  // of that, and those that wait for a parallel sublayer.
  float *hidden_, *wide_, *inner_, *narrow_, *held_;
};

}  // namespace tidar
