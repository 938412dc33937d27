#include "step.h"

#include <algorithm>
#include <cmath>

#include "checks.h"

namespace tidar {

void compute_logits(const Model& model, ThreadPool& pool, Projector& projector, int count,
                    const Projector::Source& states, float* logits) {
  projector.project(pool, model.head, count, 0, states, logits);
  if (model.logit_scale == 1 && !model.logit_cap) return;
  pool.each(count, [&](int line, int) {
    model.kernels->scale(logits + size_t(line) * model.vocabulary(), model.vocabulary(), model.logit_scale,
                         model.logit_cap);
  });
}

Step::Step(const Model& model, const std::vector<Part>& parts, const std::vector<Angles>& angles, Workspace& workspace)
    : model_(model),
      kernels_(*model.kernels),
      parts_(parts),
      slots_(model, parts),
      workspace_(workspace),
      width_(model.width()) {
  int last_position = 0;
  size_t widest = 0, innermost = 0, held = 0;
  for (int slot = 0; slot < slots_.size(); ++slot) last_position = std::max(last_position, slots_[slot].position);
  require(!model.positions || last_position < model.positions.rows(), "The text is longer than the model's positions.");
  for (const Sublayer& sublayer : model.sublayers) {
    widest = std::max<size_t>(widest, sublayer.in.outputs());
    innermost = std::max<size_t>(innermost, sublayer.out ? sublayer.out.inputs() : width_);
    held = sublayer.is_parallel ? width_ : held;
    const Attention* attention = std::get_if<Attention>(&sublayer.work);
    if (!attention || attention->rotary < 0) continue;
    require(attention->rotary < int(angles.size()), "A table of rotary positions is missing.");
    require(2 * angles[attention->rotary].pairs <= attention->head_width, "The rotary positions do not fit.");
  }
  for (int table = 0; table < int(angles.size()); ++table)
    for (int slot = 0; slot < slots_.size(); ++slot)
      slot_angles_.push_back(slots_.angles(slot, parts[slots_[slot].part], angles, table));
  for (int number = 0; number < int(parts.size()); ++number) {
    const Part& part = parts[number];
    part.cache->reserve(part.start, part.start + int(slots_.of_part(number).size()));
    part.cache->state.reserve(part.settled, part.start + int(part.tokens.size()));
  }
  const size_t count = slots_.size();
  hidden_ = workspace.hidden.reserve(count * width_);
  wide_ = workspace.wide.reserve(count * widest);
  inner_ = workspace.inner.reserve(count * innermost);
  narrow_ = workspace.narrow.reserve(count * width_);
  held_ = workspace.held.reserve(count * held);
}

std::vector<bool> Step::run(ThreadPool& pool, float* logits, float* mask_states, const Taps& taps) {
  const int count = model_.sublayers.size();
  const auto tap = [&](int after) {
    for (size_t index = 0, width = taps.after.size() * width_; index < taps.after.size(); ++index)
      for (int slot = slots_.masks(); taps.after[index] == after && slot < slots_.size(); ++slot)
        std::copy_n(hidden_ + slot * width_, width_, taps.to + (slot - slots_.masks()) * width + index * width_);
  };
  embed(pool);
  for (int first = 0, end; first < count; first = end) {
    end = count;
    for (int after : taps.after) end = after > first ? std::min(end, after) : end;
    tap(first), run_sublayers(pool, first, end);
  }
  for (const Part& part : parts_) part.cache->state.advance(part.settled, part.start + int(part.tokens.size()));
  const std::vector<bool> are_finite = finish(pool, logits, mask_states);
  tap(count);
  return are_finite;
}

void Step::embed(ThreadPool& pool) {
  pool.each(slots_.size(), [&](int slot, int) { embed(slot); });
  const LayerInputs& inputs = model_.layer_inputs;
  const size_t count = inputs.projection.outputs();
  if (!count) return;
  float *all = workspace_.layer_inputs.reserve(slots_.size() * count),
        *rooms = workspace_.scratch.reserve(pool.size() * count);
  const auto embedding_of = [&](int slot, float*) { return hidden_ + slot * width_; };
  workspace_.projector.project(pool, inputs.projection, slots_.size(), slots_.masks(), embedding_of, all);
  pool.each(slots_.size(), [&](int slot, int thread) {
    float *line = all + slot * count, *room = rooms + thread * count;
    kernels_.scale(line, count, inputs.projection_scale, 0);
    inputs.norm.apply(kernels_, line, count, line);
    if (slot >= slots_.masks()) {
      inputs.table.read_row(parts_[slots_[slot].part].tokens[slots_[slot].index], room);
      kernels_.add(room, count, inputs.token_scale, line);
    }
    kernels_.scale(line, count, inputs.scale, 0);
  });
}

void Step::run_sublayers(ThreadPool& pool, int first, int end) {
  pool_ = &pool;
  for (int index = first; index < end; ++index) {
    sublayer_ = &model_.sublayers[index];
    std::visit([&](const auto& work) { run(work); }, sublayer_->work);
    finished_ = sublayer_;
  }
  pool.each(slots_.size(), [&](int slot, int) { add_output(slot); });
  finished_ = nullptr;
}

std::vector<bool> Step::finish(ThreadPool& pool, float* logits, float* mask_states) {
  std::vector<char> is_finite(slots_.size());
  pool.each(slots_.size(), [&](int slot, int) {
    float* state = (slot < slots_.masks() ? mask_states : hidden_) + slot * width_;
    model_.norm.apply(kernels_, hidden_ + slot * width_, width_, state);
    is_finite[slot] = std::all_of(state, state + width_, [](float value) { return std::isfinite(value); });
  });
  const auto state_of = [&](int line, float*) { return state(line); };
  compute_logits(model_, pool, workspace_.projector, slots_.wanted().size(), state_of, logits);

  std::vector<bool> by_part(parts_.size(), true);
  for (int slot = 0; slot < slots_.size(); ++slot)
    if (!is_finite[slot]) by_part[slots_[slot].part] = false;
  return by_part;
}

void Step::embed(int slot) {
  const Part& part = parts_[slots_[slot].part];
  const bool is_rooted = slot < slots_.masks() && slots_[slot].parent < 0;
  const size_t index = is_rooted ? 0 : slots_[slot].index;
  float *to = hidden_ + slot * width_, *room = narrow_ + slot * width_;
  if (index >= part.tokens.size()) {
    model_.mask_embeddings.read_row((index - part.tokens.size()) % model_.block_size(), to);
  } else if (const float* line = slots_[slots_.of_part(slots_[slot].part)[index]].embedding) {
    std::copy_n(line, width_, to);
  } else {
    model_.embeddings.read_row(part.tokens[index], to);
    kernels_.scale(to, width_, model_.token_scale, 0);
  }
  kernels_.scale(to, width_, model_.input_scale, 0);
  if (!model_.positions) return;
  model_.positions.read_row(slots_[slot].position, room);
  kernels_.add(room, width_, 1, to);
}

// Adds the output of the sublayer that has finished, if any, to a slot's residual stream, or holds it back.
void Step::add_output(int slot) {
  if (!finished_) return;
  float *hidden = hidden_ + slot * width_, *output = narrow_ + slot * width_;
  finished_->after.apply(kernels_, output, width_, output);
  if (finished_->is_parallel) kernels_.add(held_ + slot * width_, width_, 1, output);
  if (finished_ != &model_.sublayers.back() && finished_[1].is_parallel) {
    std::copy_n(output, width_, held_ + slot * width_);
    return;
  }
  finished_->joint.apply(kernels_, output, width_, output);
  kernels_.add(output, width_, finished_->scale, hidden);
  if (finished_->stream_scale != 1) kernels_.scale(hidden, width_, finished_->stream_scale, 0);
}

// Brings a slot's residual stream up to date, and returns what the sublayer's first norm makes of it.
const float* Step::input(int slot, float* room) {
  add_output(slot);
  sublayer_->before.apply(kernels_, hidden_ + slot * width_, width_, room);
  return room;
}

void Step::project_in() {
  const auto source = [&](int slot, float* room) { return input(slot, room); };
  workspace_.projector.project(*pool_, sublayer_->in, slots_.size(), slots_.masks(), source, wide_, &sublayer_->out);
}

void Step::project_out(const Projector::Source& source) {
  workspace_.projector.project(*pool_, sublayer_->out, slots_.size(), slots_.masks(), source, narrow_, &next_weights());
}

const Projection& Step::next_weights() const {
  return sublayer_ == &model_.sublayers.back() ? model_.head : sublayer_[1].in;
}

}  // namespace tidar
