#include "mixer_state.h"

#include <algorithm>
#include <cstring>

#include "checks.h"

namespace tidar {

MixerState::MixerState(const std::vector<MixerShape>& shapes) : shapes_(shapes), layers_(shapes.size()) {}

size_t MixerState::bytes() const {
  size_t bytes = 0;
  for (const Layer& layer : layers_)
    bytes += layer.rows.size() * sizeof(StripRow) + layer.log.capacity() * sizeof(float);
  return bytes;
}

size_t MixerState::usual_bytes(int lines) const {
  size_t bytes = 0;
  for (int mixer = 0; const MixerShape& shape : shapes_)
    bytes += size_t(shape.strips) * shape.strip_rows * sizeof(StripRow) + log_size(mixer++, lines) * sizeof(float);
  return bytes;
}

std::vector<char> MixerState::saved() const {
  std::vector<char> bytes;
  const auto put = [&](const void* from, size_t size) {
    bytes.insert(bytes.end(), static_cast<const char*>(from), static_cast<const char*>(from) + size);
  };
  put(&settled_, sizeof settled_);
  put(&end_, sizeof end_);
  for (size_t mixer = 0; mixer < layers_.size(); ++mixer) {
    require(layers_[mixer].log.size() >= log_size(mixer, end_ - settled_), "The state has taken no step.");
    put(layers_[mixer].rows.data(), layers_[mixer].rows.size() * sizeof(StripRow));
    put(layers_[mixer].log.data(), log_size(mixer, end_ - settled_) * sizeof(float));
  }
  return bytes;
}

void MixerState::load(std::span<const char> bytes) {
  const auto take = [&](void* to, size_t size) {
    require(size <= bytes.size(), "The state is cut short.");
    if (size) std::memcpy(to, bytes.data(), size);
    bytes = bytes.subspan(size);
  };
  MixerState loaded(shapes_);
  take(&loaded.settled_, sizeof settled_);
  take(&loaded.end_, sizeof end_);
  require(0 <= loaded.settled_ && loaded.settled_ <= loaded.end_, "The state's log ends before it starts.");
  const int lines = loaded.end_ - loaded.settled_;
  for (size_t mixer = 0; mixer < layers_.size(); ++mixer)
    require(log_size(mixer, lines) * sizeof(float) <= bytes.size(), "The state is cut short.");
  loaded.reserve(loaded.settled_, loaded.end_);
  for (Layer& layer : loaded.layers_) {
    take(layer.rows.data(), layer.rows.size() * sizeof(StripRow));
    take(layer.log.data(), layer.log.size() * sizeof(float));
  }
  require(bytes.empty(), "The state is of another model.");
  *this = std::move(loaded);
}

size_t MixerState::log_size(int mixer, int lines) const {
  return (size_t(shapes_[mixer].history) + lines) * shapes_[mixer].line;
}

void MixerState::reserve(int settled, int end) {
  for (size_t mixer = 0; mixer < layers_.size(); ++mixer) {
    const MixerShape& shape = shapes_[mixer];
    const size_t size = log_size(mixer, std::max(end_ - settled_, end - settled));
    layers_[mixer].rows.resize(size_t(shape.strips) * shape.strip_rows);
    layers_[mixer].log.resize(std::max(size, layers_[mixer].log.size()));
  }
}

void MixerState::keep(ThreadPool& pool, int start, const std::vector<int>& indices) {
  if (layers_.empty() || indices.empty()) return;
  require(start >= settled_ && start + indices.back() < end_, "The path leaves the log.");
  pool.each(layers_.size(), [&](int mixer, int) {
    for (int i = 0; i < int(indices.size()); ++i)
      if (indices[i] != i) std::copy_n(line(mixer, start + indices[i]), shapes_[mixer].line, line(mixer, start + i));
  });
}

}  // namespace tidar
