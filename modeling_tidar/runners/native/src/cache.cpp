#include "cache.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace tidar {

size_t Cache::strip_bytes(int capacity) const {
  return size_t(capacity) * round_up(model_->head_width, kCacheGrain) * bytes_of(model_->cache_format);
}

Entries Cache::entries(int layer, int head) const {
  char* keys = layers_[layer].get() + 2 * head * strip_bytes(capacity_);
  return {keys, keys + strip_bytes(capacity_), model_->cache_format, model_->head_width};
}

void Cache::reserve(int count) {
  if (count <= capacity_) return;
  // Room to spare makes growing take linear time.
  const int capacity = round_up(checked_size(count) + std::max(256, count / 4), kCacheGrain),
            strips = 2 * model_->kv_heads;
  const size_t held = strip_bytes(capacity_), bytes = strip_bytes(capacity);
  capacity_ = 0;  // If memory runs out halfway, no call can reach a layer of the wrong size.
  for (std::shared_ptr<char>& layer : layers_) {
    const std::shared_ptr<char> larger = allocate(strips * bytes);
    for (int strip = 0; held && strip < strips; ++strip)
      std::memcpy(larger.get() + strip * bytes, layer.get() + strip * held, held);
    layer = larger;
  }
  capacity_ = capacity;
}

void Cache::keep(ThreadPool& pool, int start, const std::vector<int>& indices) {
  require(start >= 0 && start <= capacity_, "The path starts outside the cache.");
  for (size_t i = 0; i < indices.size(); ++i)
    require(indices[i] > (i ? indices[i - 1] : -1) && indices[i] < capacity_ - start, "The path leaves the cache.");
  const Kernels& kernels = *model_->kernels;
  const size_t width = model_->head_width;
  std::vector<float> room(layers_.size() * 2 * width);
  pool.each(layers_.size(), [&](int layer, int) {
    float *key = room.data() + layer * 2 * width, *value = key + width;
    for (int head = 0; head < model_->kv_heads; ++head)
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
  copy.reserve(length);
  const int whole = length - length % kCacheGrain;  // The entries of one grain are interleaved.
  std::vector<float> key(model_->head_width), value(model_->head_width);
  for (int layer = 0; length && layer < int(layers_.size()); ++layer)
    for (int head = 0; head < model_->kv_heads; ++head) {
      const Entries from = entries(layer, head), to = copy.entries(layer, head);
      std::memcpy(to.keys, from.keys, strip_bytes(whole));
      std::memcpy(to.values, from.values, strip_bytes(whole));
      for (int index = whole; index < length; ++index) {
        model_->kernels->get_entry(from, index, key.data(), value.data());
        model_->kernels->put_entry(to, index, key.data(), value.data());
      }
    }
  return copy;
}

void Cache::write(int layer, int length, const float* from) {
  require(layer >= 0 && layer < int(layers_.size()), "There is no such layer.");
  reserve(length);
  const size_t width = model_->head_width, values = width * length * model_->kv_heads;
  for (int head = 0; head < model_->kv_heads; ++head)
    for (int index = 0; index < length; ++index, from += width)
      model_->kernels->put_entry(entries(layer, head), index, from, from + values);
}

void Cache::read(ThreadPool& pool, int layer, int length, float* to) const {
  require(layer >= 0 && layer < int(layers_.size()) && length <= capacity_, "The cache has no such entries.");
  const size_t width = model_->head_width, values = width * length * model_->kv_heads;
  pool.each(model_->kv_heads, [&](int head, int) {
    float* key = to + head * width * length;
    for (int index = 0; index < length; ++index, key += width)
      model_->kernels->get_entry(entries(layer, head), index, key, key + values);
  });
}

}  // namespace tidar
