// What the convolutional and recurrent sublayers, the mixers, remember of one row.
#pragma once

#include <span>
#include <vector>

#include "model.h"

namespace tidar {

// A recurrent head's matrix is large, and cannot go back. So it holds only the first `settled` tokens of the row.
// Each later token has a line in a log: the inputs of the convolution, and then its keys, updates and decays. Lines
// are kept or dropped as keys and values are, and a later step applies those that have settled, once.
class MixerState {
 public:
  explicit MixerState(const std::vector<MixerShape>& shapes);

  int settled() const { return settled_; }
  const std::vector<MixerShape>& shapes() const { return shapes_; }
  size_t bytes() const;
  // What it takes once it has run, with so many lines in its log.
  size_t usual_bytes(int lines) const;
  // A state as bytes, for a file. `load` throws unless they are those of a state with its shapes.
  std::vector<char> saved() const;
  void load(std::span<const char> bytes);
  bool fits(const Model& model) const { return shapes_ == model.mixer_shapes; }
  // Has a state that is still empty begin after `length` tokens.
  void start_at(int length) { settled_ = end_ = length; }

  // Whether a step can follow `start` tokens, and leave `settled` of them settled: no more, or all of them.
  bool can_step(int start, int settled) const {
    return settled_ <= start && start <= end_ && (settled == settled_ || settled >= start);
  }
  // Makes room for such a step, whose tokens end before entry `end`.
  void reserve(int settled, int end);
  // To be called when the step has written the log of each mixer.
  void advance(int settled, int end) { settled_ = settled, end_ = end; }
  // As `Cache::keep`.
  void keep(ThreadPool& pool, int start, const std::vector<int>& indices);

  // Returns the line of an entry, in a log that starts at `settled`. It also has the convolution's history before that.
  float* line(int mixer, int entry, int settled) {
    return layers_[mixer].log.data() + size_t(entry - settled + shapes_[mixer].history) * shapes_[mixer].line;
  }
  float* line(int mixer, int entry) { return line(mixer, entry, settled_); }
  float* strip(int mixer, int index) { return layers_[mixer].rows[size_t(index) * shapes_[mixer].strip_rows].values; }

 private:
  struct alignas(64) StripRow {
    float values[kStripColumns];
  };
  struct Layer {
    std::vector<StripRow> rows;
    std::vector<float> log;
  };

  size_t log_size(int mixer, int lines) const;

  std::vector<MixerShape> shapes_;
  std::vector<Layer> layers_;
  int settled_ = 0, end_ = 0;  // The log has lines for the entries before `end_`.
};

}  // namespace tidar
