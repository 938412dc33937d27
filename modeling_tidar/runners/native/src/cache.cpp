#include "cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checks.h"

namespace tidar {

size_t Cache::strip_bytes(int layer, int capacity) const {
  return size_t(capacity) * round_up(model_->kv_shapes[layer].width, kHeadGrain) * bytes_of(model_->cache_format);
}

size_t Cache::bytes() const {
  size_t bytes = state.bytes();
  for (int layer = 0; layer < int(layers_.size()); ++layer)
    bytes += 2 * model_->kv_shapes[layer].heads * strip_bytes(layer, capacity_);
  return bytes;
}

Entries Cache::entries(int layer, int head) const {
  char* keys = layers_[layer].get() + 2 * head * strip_bytes(layer, capacity_);
  return {keys, keys + strip_bytes(layer, capacity_), model_->cache_format, model_->kv_shapes[layer].width};
}

void Cache::reserve(int count) {
  if (count <= capacity_) return;
  // Room to spare makes growing take linear time.
  const int capacity = round_up(checked_size(count) + std::max(256, count / 4), kCacheGrain);
  const int before = std::exchange(capacity_, 0);  // If memory runs out halfway, no call can reach a layer.
  for (int layer = 0; layer < int(layers_.size()); ++layer) {
    const int strips = 2 * model_->kv_shapes[layer].heads;
    const size_t held = strip_bytes(layer, before), bytes = strip_bytes(layer, capacity);
    const std::shared_ptr<char> larger = allocate(strips * bytes);
    for (int strip = 0; held && strip < strips; ++strip)
      std::memcpy(larger.get() + strip * bytes, layers_[layer].get() + strip * held, held);
    layers_[layer] = larger;
  }
  capacity_ = capacity;
}

void Cache::keep(ThreadPool& pool, int start, const std::vector<int>& indices) {
  require(start >= 0 && start <= capacity_, "The path starts outside the cache.");
  for (size_t i = 0; i < indices.size(); ++i)
    require(indices[i] > (i ? indices[i - 1] : -1) && indices[i] < capacity_ - start, "The path leaves the cache.");
  state.keep(pool, start, indices);
  const Kernels& kernels = *model_->kernels;
  size_t width = 0;
  for (const KvShape& shape : model_->kv_shapes) width = std::max<size_t>(width, shape.width);
  std::vector<float> room(layers_.size() * 2 * width);
  pool.each(layers_.size(), [&](int layer, int) {
    float *key = room.data() + layer * 2 * width, *value = key + width;
    for (int head = 0; head < model_->kv_shapes[layer].heads; ++head)
      for (int i = 0; i < int(indices.size()); ++i) {
        if (indices[i] == i) continue;
        kernels.get_entry(entries(layer, head), start + indices[i], key, value);
        kernels.put_entry(entries(layer, head), start + i, key, value);
      }
  });
}

Cache Cache::prefix(int length) const {
  require(length >= 0 && length <= capacity_, "The cache has no such entries.");
  Cache copy(model_);
  copy.reserve(length), copy.state.start_at(length);
  const int whole = length - length % kCacheGrain;  // The entries of one grain are interleaved.
  for (int layer = 0; length && layer < int(layers_.size()); ++layer) {
    const auto [heads, width] = model_->kv_shapes[layer];
    std::vector<float> key(width), value(width);
    for (int head = 0; head < heads; ++head) {
      const Entries from = entries(layer, head), to = copy.entries(layer, head);
      std::memcpy(to.keys, from.keys, strip_bytes(layer, whole));
      std::memcpy(to.values, from.values, strip_bytes(layer, whole));
      for (int index = whole; index < length; ++index) {
        model_->kernels->get_entry(from, index, key.data(), value.data());
        model_->kernels->put_entry(to, index, key.data(), value.data());
      }
    }
  }
  return copy;
}

void Cache::write(int layer, int start, int length, const float* from) {
  require(layer >= 0 && layer < int(layers_.size()), "There is no such layer.");
  require(start >= 0 && start <= capacity_, "The entries start outside the cache.");
  reserve(start + length), state.start_at(start + length);
  const auto [heads, width] = model_->kv_shapes[layer];
  for (int head = 0; head < heads; ++head)
    for (int index = 0; index < length; ++index, from += width)
      model_->kernels->put_entry(entries(layer, head), start + index, from, from + size_t(width) * length * heads);
}

void Cache::read(ThreadPool& pool, int layer, int length, float* to) const {
  require(layer >= 0 && layer < int(layers_.size()) && length <= capacity_, "The cache has no such entries.");
  const size_t heads = model_->kv_shapes[layer].heads, width = model_->kv_shapes[layer].width;
  pool.each(heads, [&](int head, int) {
    float* key = to + head * width * length;
    for (int index = 0; index < length; ++index, key += width)
      model_->kernels->get_entry(entries(layer, head), index, key, key + width * length * heads);
  });
}

}  // namespace tidar
