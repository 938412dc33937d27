// Linear layers that share their input, with their low-rank update, and what computes them.
#pragma once

#include <functional>
#include <vector>

#include "buffer.h"
#include "inputs.h"
#include "matrix.h"
#include "thread_pool.h"

namespace tidar {

struct Linear {
  Matrix weight;
  Vector bias;
  Matrix up;  // Its rows of the update, if there is one.
};

// The outputs of its layers lie side by side. Masks also get `up(down(input))`.
class Projection {
 public:
  Projection() = default;
  explicit Projection(std::vector<Linear> layers, Matrix down = {});

  explicit operator bool() const { return !layers_.empty(); }
  const std::vector<Linear>& layers() const { return layers_; }
  const Matrix& down() const { return down_; }
  const Matrix& first() const { return layers_[0].weight; }
  int inputs() const { return first().columns(); }
  bool is_dense() const { return is_dense_; }
  int outputs() const { return outputs_; }
  int tasks() const { return tasks_; }
  bool fits(const Kernels& kernels, int inputs, int outputs) const;

 private:
  std::vector<Linear> layers_;
  Matrix down_;
  int outputs_ = 0, tasks_ = 0;
  bool is_dense_ = true;
};

// Computes projections, in working memory of its own.
class Projector {
 public:
  // Returns the input of a slot. It may write that into `room`, which holds as many floats.
  using Source = std::function<const float*(int slot, float* room)>;

  // Writes a line of outputs for each slot. The first `masks` slots get the update.
  // `source` is called once for each slot, on any thread, before any output is written.
  // If the `next` projection is given, reading its weights begins before this one ends.
  void project(ThreadPool& pool, const Projection& projection, int slots, int masks, const Source& source,
               float* outputs, const Projection* next = nullptr);

 private:
  void pack(ThreadPool& pool, const Projection& projection, const Source& source, const Inputs& inputs,
            const Inputs& low);
  void reduce(ThreadPool& pool, const Projection& projection, const Inputs& low);

  ProductInputs inputs_, low_inputs_;
  Buffer<char> mask_inputs_, gathered_;
  Buffer<float> room_;
};

}  // namespace tidar
