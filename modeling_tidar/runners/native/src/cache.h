// What one row remembers: its keys and values, and the state of its mixers.
#pragma once

#include <memory>
#include <vector>

#include "mixer_state.h"
#include "model.h"

namespace tidar {

// It does not know the row's length. A step writes its fresh entries past that, and `keep` moves the path together.
class Cache {
 public:
  explicit Cache(std::shared_ptr<const Model> model)
      : state(model->mixer_shapes), model_(std::move(model)), layers_(model_->kv_shapes.size()) {}

  const Model& model() const { return *model_; }
  // Whether `other` lays its keys and values out in the same way, as a quantized copy of the model does.
  bool fits(const Model& other) const {
    return other.kernels == model_->kernels && other.kv_shapes == model_->kv_shapes &&
           other.mixer_shapes == model_->mixer_shapes && other.cache_format == model_->cache_format;
  }
  int capacity() const { return capacity_; }
  size_t bytes() const;
  Entries entries(int layer, int head) const;

  // Makes room for `count` entries, and keeps what it holds.
  void reserve(int count);
  // Moves the entry at `start + indices[i]` to `start + i`. The indices must rise.
  void keep(ThreadPool& pool, int start, const std::vector<int>& indices);
  // Returns a cache with the first `length` keys and values, to the bit, and nothing of the others. Its mixers start
  // afresh there, until it is given a `state`.
  Cache prefix(int length) const;
  // Copy `length` entries of a layer from or to floats of the shape (keys and values, heads, length, width).
  void write(int layer, int start, int length, const float* from);
  void read(ThreadPool& pool, int layer, int length, float* to) const;

  MixerState state;

 private:
  size_t strip_bytes(int layer, int capacity) const;

  std::shared_ptr<const Model> model_;
  // For each layer a strip for the keys, and one for the values, of each head.
  std::vector<std::shared_ptr<char>> layers_;
  int capacity_ = 0;
};

}  // namespace tidar
