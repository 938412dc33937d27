// What one row remembers: its keys and values, and the state of its mixers.
#pragma once

#include <memory>
#include <vector>

#include "mixer_state.h"
#include "model.h"

namespace tidar {

// The keys and values lie in pages of `kPageEntries` entries, which rows with a common start share. A row that is to
// write into a shared page first gets a copy of it.
//
// It does not know the row's length. A step writes its fresh entries past that, and `keep` moves the path together.
class Cache {
 public:
  // It keeps none of the model's weights alive.
  explicit Cache(const Model& model);

  // The bytes of all pages in this process.
  static size_t live_bytes();

  // Whether `model` lays its keys and values out in the same way, as a quantized copy of the cache's model does.
  bool fits(const Model& model) const;
  const std::vector<KvShape>& shapes() const { return layout_->shapes; }
  int capacity() const { return int(pages_.size()) * kPageEntries; }
  size_t page_bytes() const { return layout_->strips.back(); }
  // Counts each page by its share among the caches that hold it, so that a sum over them counts it once.
  size_t bytes() const;
  const std::shared_ptr<char>& page(int index) const;
  Entries entries(int layer, int head) const;

  // Lets the entries from `start` to `end` be written, and keeps what it holds.
  void reserve(int start, int end);
  // Moves the entry at `start + indices[i]` to `start + i`. The indices must rise.
  void keep(ThreadPool& pool, int start, const std::vector<int>& indices);
  // Returns a cache that shares the pages with the first `length` keys and values. Its mixers start afresh there, until
  // it is given a `state`.
  Cache prefix(int length) const;
  // Copy `length` entries of a layer from or to floats of the shape (keys and values, heads, length, width).
  void write(int layer, int start, int length, const float* from);
  void read(ThreadPool& pool, int layer, int length, float* to) const;

  MixerState state;

 private:
  // A page has a strip for each head of each layer, with its keys and then its values.
  struct Layout {
    const Kernels* kernels;
    Format format;
    std::vector<KvShape> shapes;
    std::vector<int> first_strips;  // Of each layer.
    std::vector<size_t> strips;     // The bytes before each, and then those of all.
  };

  Cache(std::shared_ptr<const Layout> layout, const std::vector<MixerShape>& mixer_shapes);
  static std::shared_ptr<const Layout> layout_of(const Model& model);
  std::shared_ptr<char> new_page() const;
  void put_page(size_t index, std::shared_ptr<char> page);

  std::shared_ptr<const Layout> layout_;
  std::vector<std::shared_ptr<char>> pages_;
  std::vector<std::vector<char*>> strips_;  // Where each strip lies in each page.
};

}  // namespace tidar
