// The convolutional and recurrent sublayers. Each slot goes on from its parent, and a block's masks come in order.
#include <algorithm>
#include <cmath>
#include <utility>

#include "checks.h"
#include "step.h"

namespace tidar {
namespace {

float time_of(const Recurrence& layer, int head, float input) {
  input += layer.time_biases[head];
  return input > 20 ? input : std::log1p(std::exp(input));
}

// For each slot of a part, which copy of a strip it starts from and which it leaves. -1 is the row's own.
struct Copies {
  std::vector<int> from, to;
  int count = 0;
};

// A slot writes over the copy of its parent if no later slot needs that, so a chain takes one copy.
Copies copies_for(const Part& part, const Slots& slots, const std::vector<int>& members, int first) {
  std::vector<int> last_child(members.size());
  for (int index = 0; index < int(members.size()); ++index)
    if (const int parent = slots[members[index]].parent; parent >= 0) last_child[parent] = index;
  Copies copies{{}, {}, first < 0 ? 0 : 1};
  for (int index = 0; index < int(members.size()); ++index) {
    const int parent = slots[members[index]].parent, from = parent < 0 ? first : copies.to[parent];
    const bool is_in_place =
        part.start + index < part.settled || (from >= 0 && parent >= 0 && last_child[parent] == index);
    copies.from.push_back(from), copies.to.push_back(is_in_place ? from : copies.count++);
  }
  return copies;
}

}  // namespace

void Step::run(const ShortConv& conv) {
  const int channels = conv.channels;
  project_in();
  convolve(
      conv,
      [&](int slot, float* line) { kernels_.activate(wide(slot), wide(slot) + 2 * channels, channels, {}, line); },
      [&](int slot, float* outputs) { kernels_.activate(outputs, wide(slot) + channels, channels, {}, inner(slot)); });
  write_logs();
  project_out([&](int slot, float*) { return inner(slot); });
}

void Step::run(const DeltaNet& net) {
  const int strengths = net.channels + net.values();
  scan(net, {0, strengths + net.heads, strengths, 0, net.keys(), 2 * net.keys()});
  project_out([&](int slot, float* room) {
    net.norm.apply(kernels_, inner(slot), net.values(), room);
    kernels_.activate(wide(slot) + net.channels, room, net.values(), {Activation::silu}, room);
    return room;
  });
}

void Step::run(const Mamba2& mamba) {
  const int values = mamba.values(), width = mamba.value_width;
  scan(mamba, {values, values + mamba.channels, -1, values + mamba.keys(), values, 0});
  project_out([&](int slot, float* room) {
    const float* convolved = workspace_.mixed.data() + size_t(slot) * mamba.channels;
    for (int head = 0; head < mamba.heads; ++head)
      kernels_.add(convolved + head * width, width, mamba.skips[head], inner(slot) + head * width);
    kernels_.activate(wide(slot), inner(slot), values, {Activation::silu}, room);
    mamba.norm.apply(kernels_, room, values, room);
    return room;
  });
}

// Has each slot's inputs written into its `line`, convolves them into `workspace_.mixed`, and has those finished.
void Step::convolve(const Convolution& conv, const std::function<void(int, float*)>& write_inputs,
                    const std::function<void(int, float*)>& finish) {
  const size_t channels = conv.channels;
  const float* taps = reinterpret_cast<const float*>(conv.taps.data);
  float* all = workspace_.mixed.reserve(slots_.size() * channels);
  workspace_.lines.reserve(size_t(slots_.size()) * model_.mixer_shapes[mixer()].line);
  pool_->each(slots_.size(), [&](int slot, int) { write_inputs(slot, line(slot)); });
  pool_->each(slots_.size(), [&](int slot, int) {
    const Part& part = parts_[slots_[slot].part];
    const std::vector<int>& members = slots_.of_part(slots_[slot].part);
    float* outputs = all + slot * channels;
    conv.bias.data ? kernels_.widen(conv.bias, 0, channels, outputs) : void(std::fill_n(outputs, channels, 0));
    for (int tap = conv.history(), index = slots_[slot].index; tap >= 0; --tap) {
      const float* inputs = index < 0 ? part.cache->state.line(mixer(), part.start + index) : line(members[index]);
      kernels_.add_products(inputs, taps + tap * channels, channels, outputs);
      index = index < 0 ? index - 1 : slots_[members[index]].parent;
    }
    finish(slot, outputs);
  });
}

// Runs a recurrent layer up to what its queries read, which goes into `inner_`. A delta net has strengths.
void Step::scan(const Recurrence& layer, const Places& places) {
  const bool is_delta_net = places.strengths >= 0;
  const int channels = layer.channels, size = layer.key_width;
  const int keys = channels, updates = keys + layer.keys(), decays = updates + layer.values();  // In a line.
  const auto write_inputs = [&](int slot, float* line) { std::copy_n(wide(slot) + places.channels, channels, line); };
  project_in();
  convolve(layer, write_inputs, [&](int slot, float* convolved) {
    kernels_.activate(convolved, nullptr, channels, {Activation::silu}, convolved);
    // A delta net's keys get a length of 1, and its queries one of `1 / sqrt(size)`.
    const auto sized = [&](float gain) { return Norm{is_delta_net ? size : 0, {}, {}, gain, 1e-6f / size}; };
    sized(1.0f / size).apply(kernels_, convolved + places.queries, layer.keys(), convolved + places.queries);
    sized(1 / std::sqrt(float(size))).apply(kernels_, convolved + places.keys, layer.keys(), line(slot) + keys);
    for (int head = 0; head < layer.heads; ++head) {
      float& scalar = wide(slot)[places.times + head];  // It becomes the strength.
      const float time = time_of(layer, head, scalar), power = -std::exp(layer.log_rates[head]) * time;
      line(slot)[decays + head] = power < -46 ? 0 : std::exp(power);  // Subnormal numbers would be slow.
      scalar = is_delta_net ? 1 / (1 + std::exp(-wide(slot)[places.strengths + head])) : time;
    }
  });

  std::vector<Copies> copies;
  size_t most = 0;
  for (int number = 0; number < int(parts_.size()); ++number) {
    const Part& part = parts_[number];
    copies.push_back(copies_for(part, slots_, slots_.of_part(number), part.settled < part.start ? 0 : -1));
    most = std::max<size_t>(most, copies.back().count);
  }
  const int strips = model_.mixer_shapes[mixer()].strips, per_head = strips / layer.heads;
  const size_t strip_size = size_t(size) * kStripColumns;
  float* scratch = workspace_.scratch.reserve(pool_->size() * most * strip_size);
  pool_->each(checked_size(parts_.size() * strips), [&](int task, int thread) {
    const int number = task / strips, head = task % strips / per_head, first = task % per_head * kStripColumns;
    const int key = head / (layer.heads / layer.key_heads) * size, value = head * layer.value_width + first;
    const Part& part = parts_[number];
    MixerState& state = part.cache->state;
    float* own = state.strip(mixer(), task % strips);
    const auto step_of = [&](int from, int to, float* line) {
      const auto strip = [&](int copy) { return copy < 0 ? own : scratch + (thread * most + copy) * strip_size; };
      return StripStep{strip(from),
                       strip(to),
                       size,
                       std::min(kStripColumns, layer.value_width - first),
                       line + keys + key,
                       line + updates + value,
                       line[decays + head]};
    };
    for (int entry = state.settled(), from = -1, to = part.settled < part.start ? 0 : -1; entry < part.start; ++entry)
      kernels_.recur(step_of(std::exchange(from, to), to, state.line(mixer(), entry)));
    for (int index = 0; int slot : slots_.of_part(number)) {
      StripStep step = step_of(copies[number].from[index], copies[number].to[index], line(slot));
      const float* convolved = workspace_.mixed.data() + size_t(slot) * channels;
      step.value = convolved + places.values + value, step.query = convolved + places.queries + key;
      step.output = inner(slot) + value, step.strength = wide(slot)[places.times + head], step.corrects = is_delta_net;
      kernels_.recur(step), ++index;
    }
  });
  write_logs();
}

// Has each row's log start at what is settled now, and adds the lines of the step's tokens.
void Step::write_logs() {
  const MixerShape& shape = model_.mixer_shapes[mixer()];
  pool_->each(parts_.size(), [&](int number, int) {
    const Part& part = parts_[number];
    MixerState& state = part.cache->state;
    const int first = part.settled == state.settled() ? part.start : part.settled - shape.history;
    for (int index = first - part.start; index < int(part.tokens.size()); ++index) {
      const int entry = part.start + index;
      const float* from = index < 0 ? state.line(mixer(), entry) : line(slots_.of_part(number)[index]);
      std::copy_n(from, shape.line, state.line(mixer(), entry, part.settled));
    }
  });
}

}  // namespace tidar
