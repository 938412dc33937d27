#include "cache.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "checks.h"

namespace tidar {
namespace {

std::atomic<size_t> bytes_in_pages;

}  // namespace

Cache::Cache(const Model& model) : Cache(layout_of(model), model.mixer_shapes) {}

Cache::Cache(std::shared_ptr<const Layout> layout, const std::vector<MixerShape>& mixer_shapes)
    : state(mixer_shapes), layout_(std::move(layout)), strips_(layout_->strips.size() - 1) {}

std::shared_ptr<const Cache::Layout> Cache::layout_of(const Model& model) {
  Layout layout{model.kernels, model.cache_format, model.kv_shapes, {}, {0}};
  for (const auto [heads, width] : layout.shapes) {
    const size_t bytes = size_t(2) * kPageEntries * round_up(width, kHeadGrain) * bytes_of(layout.format);
    layout.first_strips.push_back(int(layout.strips.size()) - 1);
    for (int head = 0; head < heads; ++head) layout.strips.push_back(layout.strips.back() + bytes);
  }
  return std::make_shared<const Layout>(std::move(layout));
}

size_t Cache::live_bytes() { return bytes_in_pages; }

bool Cache::fits(const Model& model) const {
  return model.kernels == layout_->kernels && model.kv_shapes == layout_->shapes &&
         model.cache_format == layout_->format && state.fits(model);
}

size_t Cache::bytes() const {
  size_t bytes = 0;
  for (const std::shared_ptr<char>& page : pages_) bytes += page_bytes() / page.use_count();
  return bytes;
}

const std::shared_ptr<char>& Cache::page(int index) const {
  require(index >= 0 && index < int(pages_.size()), "The cache has no such page.");
  return pages_[index];
}

Entries Cache::entries(int layer, int head) const {
  const int strip = layout_->first_strips[layer] + head;
  const size_t bytes = layout_->strips[strip + 1] - layout_->strips[strip];
  return {strips_[strip].data(), bytes / 2, layout_->format, layout_->shapes[layer].width};
}

std::shared_ptr<char> Cache::new_page() const {
  const size_t bytes = page_bytes();
  const std::shared_ptr<char> memory = allocate(bytes);
  bytes_in_pages += bytes;
  return {memory.get(), [memory, bytes](char*) { bytes_in_pages -= bytes; }};
}

// Each page starts with another strip. Large pages all start on the same sets of the CPU's cache, and the strips of one
// head would otherwise fall on a few of them.
void Cache::put_page(size_t index, std::shared_ptr<char> page) {
  for (size_t strip = 0; strip < strips_.size(); ++strip) {
    const size_t offset = layout_->strips[strip] + page_bytes() - layout_->strips[index % strips_.size()];
    strips_[strip].resize(std::max(index + 1, pages_.size()));
    strips_[strip][index] = page.get() + offset % page_bytes();
  }
  pages_.resize(std::max(index + 1, pages_.size()));
  pages_[index] = std::move(page);
}

void Cache::reserve(int start, int end) {
  require(start >= 0 && start <= capacity() && start <= end, "The entries start outside the cache.");
  for (size_t index = start / kPageEntries; start < end && index * kPageEntries < size_t(checked_size(end)); ++index) {
    const bool is_held = index < pages_.size();
    if (is_held && pages_[index].use_count() == 1) continue;
    std::shared_ptr<char> page = new_page();
    if (is_held) std::memcpy(page.get(), pages_[index].get(), page_bytes());
    put_page(index, std::move(page));
  }
}

void Cache::keep(ThreadPool& pool, int start, const std::vector<int>& indices) {
  require(start >= 0 && start <= capacity(), "The path starts outside the cache.");
  for (size_t i = 0; i < indices.size(); ++i)
    require(indices[i] > (i ? indices[i - 1] : -1) && indices[i] < capacity() - start, "The path leaves the cache.");
  reserve(start, start + int(indices.size()));
  state.keep(pool, start, indices);
  const Kernels& kernels = *layout_->kernels;
  size_t width = 0;
  for (const KvShape& shape : shapes()) width = std::max<size_t>(width, shape.width);
  std::vector<float> room(shapes().size() * 2 * width);
  pool.each(shapes().size(), [&](int layer, int) {
    float *key = room.data() + layer * 2 * width, *value = key + width;
    for (int head = 0; head < shapes()[layer].heads; ++head)
      for (int i = 0; i < int(indices.size()); ++i) {
        if (indices[i] == i) continue;
        kernels.get_entry(entries(layer, head), start + indices[i], key, value);
        kernels.put_entry(entries(layer, head), start + i, key, value);
      }
  });
}

Cache Cache::prefix(int length) const {
  require(length >= 0 && length <= capacity(), "The cache has no such entries.");
  const int count = round_up(length, kPageEntries) / kPageEntries;
  Cache start(layout_, state.shapes());
  start.state.start_at(length);
  start.pages_.assign(pages_.begin(), pages_.begin() + count);
  for (size_t strip = 0; strip < strips_.size(); ++strip)
    start.strips_[strip].assign(strips_[strip].begin(), strips_[strip].begin() + count);
  return start;
}

void Cache::write(int layer, int start, int length, const float* from) {
  require(layer >= 0 && layer < int(shapes().size()), "There is no such layer.");
  reserve(start, start + length), state.start_at(start + length);
  const auto [heads, width] = shapes()[layer];
  for (int head = 0; head < heads; ++head)
    for (int index = 0; index < length; ++index, from += width)
      layout_->kernels->put_entry(entries(layer, head), start + index, from, from + size_t(width) * length * heads);
}

void Cache::read(ThreadPool& pool, int layer, int length, float* to) const {
  require(layer >= 0 && layer < int(shapes().size()) && length <= capacity(), "The cache has no such entries.");
  const size_t heads = shapes()[layer].heads, width = shapes()[layer].width;
  pool.each(heads, [&](int head, int) {
    float* key = to + head * width * length;
    for (int index = 0; index < length; ++index, key += width)
      layout_->kernels->get_entry(entries(layer, head), index, key, key + width * length * heads);
  });
}

}  // namespace tidar
