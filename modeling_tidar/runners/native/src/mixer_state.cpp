#include "mixer_state.h"

#include <algorithm>

#include "checks.h"

namespace tidar {

MixerState::MixerState(const std::vector<MixerShape>& shapes) : shapes_(shapes), layers_(shapes.size()) {}

size_t MixerState::bytes() const {
  size_t bytes = 0;
  for (const Layer& layer : layers_)
    bytes += layer.rows.size() * sizeof(StripRow) + layer.log.capacity() * sizeof(float);
  return bytes;
}

void MixerState::reserve(int settled, int end) {
  for (size_t mixer = 0; mixer < layers_.size(); ++mixer) {
    const MixerShape& shape = shapes_[mixer];
    const size_t size = size_t(shape.history + std::max(end_ - settled_, end - settled)) * shape.line;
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
