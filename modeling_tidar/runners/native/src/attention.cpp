// The sublayer of attention.
#include <algorithm>
#include <cmath>

#include "checks.h"
#include "step.h"

namespace tidar {

void Step::run(const Attention& attention) {
  constexpr int kSlotsInRun = 32;
  const int width = attention.head_width, queries = kernels_.queries(model_.cache_format).most;
  size_t floats = 0;
  for (int part = 0; part < int(parts_.size()); ++part) {
    const int fresh = slots_.of_part(part).size();
    floats = std::max(floats, kernels_.scratch_floats(model_.cache_format, width, parts_[part].start + fresh, fresh));
  }
  // The 16 keep the lines of the scratch from falling on the same sets of the CPU's cache.
  const size_t stride = round_up(floats, 64) + 16;
  float* scratch = workspace_.scratch.reserve(pool_->size() * queries * stride);
  const std::vector<Run> slot_runs = runs_of(attention.kv_heads, 1, kSlotsInRun);
  const std::vector<Run> query_runs = query_runs_of(attention);

  project_in();
  if (attention.query_norm.width > width || attention.key_norm.width > width)
    pool_->each(slots_.size(), [&](int slot, int) {
      const auto normalize_all = [&](const Norm& norm, const Heads& heads) {
        float* values = wide(slot) + heads.first;
        if (heads && norm.width > width) norm.apply(kernels_, values, norm.width, values);
      };
      normalize_all(attention.query_norm, attention.queries), normalize_all(attention.key_norm, attention.keys);
    });
  pool_->each(slot_runs.size(), [&](int task, int) { store_entries(attention, slot_runs[task]); });
  pool_->each(query_runs.size(), [&](int task, int thread) {
    attend(attention, query_runs[task], scratch + thread * queries * stride, stride);
  });
  project_out([&](int slot, float*) {
    for (int head = 0; attention.gates && head < attention.heads; ++head) {
      float* output = inner(slot) + head * width;
      kernels_.activate(wide(slot) + attention.gates.at(head), output, width, {Activation::sigmoid}, output);
    }
    return inner(slot);
  });
}

// Splits the work of each part and head into even runs of at most `longest` items, with `per_slot` for each slot.
std::vector<Step::Run> Step::runs_of(int heads, int per_slot, int longest) const {
  std::vector<Run> runs;
  for (int part = 0; part < int(parts_.size()); ++part) {
    const int items = checked_size(slots_.of_part(part).size() * per_slot);
    const int size = tasks_for(items, tasks_for(items, longest));
    for (int head = 0; head < heads; ++head)
      for (int first = 0; first < items; first += size)
        runs.push_back({part, head, first, std::min(size, items - first)});
  }
  return runs;
}

// A run reads its head's entries once. So runs are as long as they can be while all threads get about as much to do.
std::vector<Step::Run> Step::query_runs_of(const Attention& attention) const {
  constexpr size_t kRunsThatEvenOut = 8;  // For each thread.
  const auto [tile, most] = kernels_.queries(model_.cache_format);
  const size_t threads = pool_->size();
  for (int longest = most;; longest -= tile) {
    std::vector<Run> runs = runs_of(attention.kv_heads, attention.heads / attention.kv_heads, longest);
    const bool is_even = parts_.size() == 1 && runs.size() % threads == 0;
    if (longest <= tile || is_even || runs.size() >= kRunsThatEvenOut * threads) return runs;
  }
}

// Gives a run's queries and keys their norms and positions, and puts its keys and values into the cache.
void Step::store_entries(const Attention& attention, const Run& run) {
  const Part& part = parts_[run.part];
  const int width = attention.head_width, group = attention.heads / attention.kv_heads;
  for (int item = run.first; item < run.first + run.count; ++item) {
    const int slot = slots_.of_part(run.part)[item], position = slots_[slot].position;
    const auto prepare = [&](const Heads& heads, int head, const Norm& norm) {
      float* values = wide(slot) + heads.at(head);
      if (norm.width == width) norm.apply(kernels_, values, width, values, head * width);
      if (attention.rotary < 0) return values;
      const Angles& angles = slot_angles_[size_t(attention.rotary) * slots_.size() + slot];
      kernels_.rotate(values, angles.cosines, angles.sines, angles.pairs, attention.turns_neighbours);
      return values;
    };
    for (int head = run.head * group; head < (run.head + 1) * group; ++head) {
      float* query = prepare(attention.queries, head, attention.query_norm);
      if (attention.heat)
        kernels_.scale(query, width, 1 + attention.heat * std::log(1.0f + position / attention.heat_period), 0);
    }
    if (!attention.keys) continue;
    // The value may be the very key, before its norm. So it is set aside first, where the output will go.
    float* value = inner(slot) + run.head * width;
    attention.value_norm.apply(kernels_, wide(slot) + attention.values.at(run.head), width, value, run.head * width);
    const float* key = prepare(attention.keys, run.head, attention.key_norm);
    kernels_.put_entry(part.cache->entries(attention.kv_layer, run.head), part.start + item, key, value);
  }
}

void Step::attend(const Attention& attention, const Run& run, float* scratch, size_t stride) {
  const int group = attention.heads / attention.kv_heads;
  Query queries[kMostQueries];
  for (int i = 0; i < run.count; ++i) {
    const int slot = slots_.of_part(run.part)[(run.first + i) / group],
              head = run.head * group + (run.first + i) % group;
    queries[i] = {wide(slot) + attention.queries.at(head), inner(slot) + head * attention.head_width,
                  slots_.sight(slot, attention)};
    if (attention.sinks.data) kernels_.widen(attention.sinks, head, 1, &queries[i].sink);
  }
  const Entries entries = parts_[run.part].cache->entries(attention.kv_layer, run.head);
  kernels_.attend(entries, queries, run.count, attention.scale, attention.cap, scratch, stride);
}

}  // namespace tidar
