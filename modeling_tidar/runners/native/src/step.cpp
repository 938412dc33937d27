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
      angles_(angles),
      slots_(model, parts),
      workspace_(workspace),
      width_(model.width()) {
  int last_position = 0, widest = 0;
  for (int slot = 0; slot < slots_.size(); ++slot) last_position = std::max(last_position, slots_[slot].position);
  for (const Layer& layer : model.layers) {
    widest = std::max({widest, layer.attention.in.outputs(), layer.feed_forward.in.outputs()});
    if (layer.rotary < 0) continue;
    require(layer.rotary < int(angles.size()), "A table of rotary positions is missing.");
    const Angles& table = angles[layer.rotary];
    require(last_position < table.positions && 2 * table.pairs <= model.head_width, "The rotary positions do not fit.");
  }
  for (int part = 0; part < int(parts.size()); ++part) {
    const int entries = parts[part].start + int(slots_.of_part(part).size());
    parts[part].cache->reserve(entries);
    // The 16 keep the lines of the scratch from falling on the same sets of the CPU's cache.
    const size_t stride =
        round_up(round_up(entries, kCacheGrain) * 3 / 2 + 2 * round_up(model.head_width, kCacheGrain), 64) + 16;
    scratch_stride_ = std::max(scratch_stride_, stride);
  }
  const size_t count = slots_.size();
  hidden_ = workspace.hidden.reserve(count * width_);
  wide_ = workspace.wide.reserve(count * widest);
  narrow_ = workspace.narrow.reserve(count * width_);
  attended_ = workspace.attended.reserve(count * model.heads * model.head_width);
}

std::vector<bool> Step::run(ThreadPool& pool, float* logits, float* mask_states) {
  const auto project = [&](const Projection& projection, const Projection& next, float* outputs,
                           const Projector::Source& source) {
    workspace_.projector.project(pool, projection, slots_.size(), slots_.masks(), source, outputs, &next);
  };
  const int queries = kernels_.queries(model_.cache_format);
  const std::vector<Run> slot_runs = runs_of(1, kCacheGrain);
  const std::vector<Run> query_runs = runs_of(model_.heads / model_.kv_heads, queries);
  const size_t scratch_size = queries * scratch_stride_;
  float* scratch = workspace_.scratch.reserve(pool.size() * scratch_size);

  pool.each(slots_.size(), [&](int slot, int) { embed(slot); });
  const Branch* finished = nullptr;
  for (int index = 0; index < int(model_.layers.size()); ++index) {
    const Branch &attention = model_.layers[index].attention, &feed_forward = model_.layers[index].feed_forward;
    project(attention.in, attention.out, wide_,
            [&](int slot, float* room) { return advance(slot, finished, attention.before, room); });
    pool.each(slot_runs.size(), [&](int task, int) { store_entries(index, slot_runs[task]); });
    pool.each(query_runs.size(),
              [&](int task, int thread) { attend(index, query_runs[task], scratch + thread * scratch_size); });
    project(attention.out, feed_forward.in, narrow_,
            [&](int slot, float*) { return attended_ + size_t(slot) * attention.out.first().columns(); });

    project(feed_forward.in, feed_forward.out, wide_,
            [&](int slot, float* room) { return advance(slot, &attention, feed_forward.before, room); });
    const Projection& next =
        index + 1 < int(model_.layers.size()) ? model_.layers[index + 1].attention.in : model_.head;
    project(feed_forward.out, next, narrow_, [&](int slot, float* room) {
      const int inner = feed_forward.out.first().columns();
      const float* gates = wide_ + size_t(slot) * 2 * inner;
      kernels_.activate(gates, gates + inner, inner, model_.is_gelu, room);
      return room;
    });
    finished = &feed_forward;
  }

  std::vector<char> is_finite(slots_.size());
  pool.each(slots_.size(), [&](int slot, int) {
    float* state = slot < slots_.masks() ? mask_states + slot * width_ : hidden_ + slot * width_;
    advance(slot, finished, model_.norm, state);
    is_finite[slot] = std::all_of(state, state + width_, [](float value) { return std::isfinite(value); });
  });
  const auto state_of = [&](int line, float*) { return state(line); };
  compute_logits(model_, pool, workspace_.projector, slots_.wanted().size(), state_of, logits);

  std::vector<bool> by_part(parts_.size(), true);
  for (int slot = 0; slot < slots_.size(); ++slot)
    if (!is_finite[slot]) by_part[slots_[slot].part] = false;
  return by_part;
}

// Splits the work of each part and head into even runs of at most `longest` items, with `per_slot` for each slot.
std::vector<Step::Run> Step::runs_of(int per_slot, int longest) const {
  std::vector<Run> runs;
  for (int part = 0; part < int(parts_.size()); ++part) {
    const int items = checked_size(slots_.of_part(part).size() * per_slot);
    const int size = tasks_for(items, tasks_for(items, longest));
    for (int head = 0; head < model_.kv_heads; ++head)
      for (int first = 0; first < items; first += size)
        runs.push_back({part, head, first, std::min(size, items - first)});
  }
  return runs;
}

void Step::embed(int slot) {
  const Part& part = parts_[slots_[slot].part];
  const size_t index = slots_[slot].index;
  float* to = hidden_ + slot * width_;
  if (index >= part.tokens.size()) {
    model_.mask_embeddings.read_row((index - part.tokens.size()) % model_.block_size(), to);
  } else if (index < part.embeds.size() / width_) {
    std::copy_n(part.embeds.data() + index * width_, width_, to);
  } else {
    model_.embeddings.read_row(part.tokens[index], to);
    kernels_.scale(to, width_, model_.token_scale, 0);
  }
  kernels_.scale(to, width_, model_.input_scale, 0);
}

// Adds the output of the branch that has `finished`, if any, to a slot's residual stream. Then applies the `next` norm.
const float* Step::advance(int slot, const Branch* finished, const Norm& next, float* to) {
  float *hidden = hidden_ + slot * width_, *output = narrow_ + slot * width_;
  if (finished) {
    normalize(finished->after, output, width_, output);
    kernels_.add(output, width_, model_.branch_scale, hidden);
  }
  normalize(next, hidden, width_, to);
  return to;
}

void Step::normalize(const Norm& norm, const float* from, int count, float* to) const {
  if (norm) kernels_.normalize(from, count, norm.gain, norm.offset, norm.epsilon, to);
}

// Gives a run's queries and keys their norms and positions, and puts its keys and values into the cache.
void Step::store_entries(int index, const Run& run) {
  const Layer& layer = model_.layers[index];
  const Part& part = parts_[run.part];
  const int width = model_.head_width, group = model_.heads / model_.kv_heads;
  for (int item = run.first; item < run.first + run.count; ++item) {
    const int slot = slots_.of_part(run.part)[item];
    const auto prepare = [&](float* head, const Norm& norm) {
      normalize(norm, head, width, head);
      if (layer.rotary < 0) return;
      const Angles& angles = angles_[layer.rotary];
      const size_t at = size_t(slots_[slot].position) * angles.pairs;
      kernels_.rotate(head, angles.cosines + at, angles.sines + at, angles.pairs);
    };
    float *queries = wide_ + size_t(slot) * layer.attention.in.outputs(),
          *key = queries + (model_.heads + run.head) * width;
    for (int head = run.head * group; head < (run.head + 1) * group; ++head)
      prepare(queries + head * width, layer.query_norm);
    prepare(key, layer.key_norm);
    kernels_.put_entry(part.cache->entries(index, run.head), part.start + item, key, key + model_.kv_heads * width);
  }
}

void Step::attend(int index, const Run& run, float* scratch) {
  const Layer& layer = model_.layers[index];
  const int group = model_.heads / model_.kv_heads;
  Query queries[kMostQueries];
  for (int i = 0; i < run.count; ++i) {
    const size_t slot = slots_.of_part(run.part)[(run.first + i) / group];
    const int offset = (run.head * group + (run.first + i) % group) * model_.head_width;
    queries[i] = {wide_ + slot * layer.attention.in.outputs() + offset,
                  attended_ + slot * model_.heads * model_.head_width + offset, slots_.sight(slot, layer.window)};
  }
  const Entries entries = parts_[run.part].cache->entries(index, run.head);
  kernels_.attend(entries, queries, run.count, layer.scale, layer.cap, scratch, scratch_stride_);
}

}  // namespace tidar
