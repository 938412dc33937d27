// Linear layers that share their input, with their LoRAs, and what computes them.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "buffer.h"
#include "inputs.h"
#include "matrix.h"
#include "thread_pool.h"

namespace tidar {

struct Linear {
  Matrix weight;
  Vector bias;
};

// Adds `up(down(input) * scale)` to the outputs of some of a projection's layers. Only one for masks may be quantized.
struct Lora {
  Matrix down;
  std::vector<Matrix> ups;  // One for each layer, which is empty if the LoRA leaves that layer alone.
  float scale = 1;
  bool is_for_masks = false;  // The drafter's acts on masks alone, and an adapter's on every slot.
};

// The outputs of its layers lie side by side.
class Projection {
 public:
  Projection() = default;
  // Only the first of `loras` may be for masks.
  explicit Projection(std::vector<Linear> layers, std::vector<Lora> loras = {});

  explicit operator bool() const { return !layers_.empty(); }
  const std::vector<Linear>& layers() const { return layers_; }
  const std::vector<Lora>& loras() const { return loras_; }
  bool has_lora_for_masks() const { return !loras_.empty() && loras_[0].is_for_masks; }
  // Returns the LoRAs that act in a step with so many masks.
  std::span<const Lora> loras_for(int masks) const {
    return std::span(loras_).subspan(!masks && has_lora_for_masks() ? 1 : 0);
  }
  const Matrix& first() const { return layers_[0].weight; }
  int inputs() const { return first().columns(); }
  int outputs() const { return outputs_; }
  int tasks() const { return tasks_; }
  // The bytes of the largest task among its matrices that are not dense.
  size_t gathered_bytes() const { return gathered_bytes_; }
  bool fits(const Kernels& kernels, int inputs, int outputs) const;

 private:
  void check(const Lora& lora);
  void make_room_for(const Matrix& matrix);

  std::vector<Linear> layers_;
  std::vector<Lora> loras_;
  int outputs_ = 0, tasks_ = 0;
  size_t gathered_bytes_ = 0;
};

// Computes projections, in working memory of its own.
class Projector {
 public:
  // Returns the input of a slot. It may write that into `room`, which holds as many floats.
  using Source = std::function<const float*(int slot, float* room)>;

  // Writes a line of outputs for each slot. The first `masks` slots are masks.
  // `source` is called once for each slot, on any thread, before any output is written.
  // If the `next` projection is given, reading its weights begins before this one ends.
  void project(ThreadPool& pool, const Projection& projection, int slots, int masks, const Source& source,
               float* outputs, const Projection* next = nullptr);

 private:
  // The rows of a task, as the kernels can read them.
  struct Rows {
    Weights weights;
    int first;
  };
  // What a LoRA's `down` makes of the slots that it acts on.
  struct Reduced {
    Buffer<float> lines;
    int slots = 0;
    bool shares_inputs = false;  // Whether `down` reads the very inputs of the layers.
  };

  void pack(ThreadPool& pool, const Projection& projection, std::span<const Lora> loras, const Source& source,
            const Inputs& inputs);
  void reduce(ThreadPool& pool, const Projection& projection, const Lora& lora, const Reduced& reduced);
  void finish(const Lora& lora, const Reduced& reduced, int first, int count);
  Rows rows_of(const Projection& projection, int thread, const Matrix& matrix, int task);
  // As `Kernels::multiply`, for a task of any matrix.
  void multiply(const Projection& projection, int thread, const Matrix& matrix, int task, const Inputs& inputs,
                const Outputs& outputs, const Ahead& ahead);

  ProductInputs inputs_, mask_inputs_;  // Those of the layers, and those of the `ups` of the LoRA for masks.
  Inputs packed_masks_;
  std::vector<Reduced> reduced_;  // One for each LoRA that acts.
  Buffer<char> down_inputs_, gathered_;
  Buffer<float> room_;
};

}  // namespace tidar
