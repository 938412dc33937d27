// The sublayers of an MLP, and of a mixture of experts.
#include <algorithm>
#include <cmath>
#include <limits>

#include "checks.h"
#include "step.h"

namespace tidar {
namespace {

// An expert that a slot has chosen, and the weight of its output.
struct Choice {
  int expert, slot;
  float weight;
};

// Writes a slot's `top_k` choices. It turns the router's logits into `scores`, and needs as much `room`.
void choose(const Kernels& kernels, const Experts& experts, int slot, float* scores, float* room, Choice* choices) {
  const int count = experts.experts.size();
  if (experts.is_sigmoid) kernels.activate(scores, nullptr, count, {Activation::sigmoid}, scores);
  std::fill_n(room, count, 0);
  if (experts.choice_bias.data) kernels.widen(experts.choice_bias, 0, count, room);
  kernels.add(scores, count, 1, room);
  if (!experts.is_sigmoid) {
    const float top = scores[kernels.likeliest(scores, count)];
    float sum = 0;
    for (int expert = 0; expert < count; ++expert) sum += scores[expert] = std::exp(scores[expert] - top);
    kernels.scale(scores, count, 1 / sum, 0);
  }
  // No expert may be chosen twice, whatever the logits are.
  for (int expert = 0; expert < count; ++expert)
    room[expert] = std::max(room[expert], std::numeric_limits<float>::lowest());
  float sum = 0;
  for (Choice& choice : std::span(choices, experts.top_k)) {
    const int expert = kernels.likeliest(room, count);
    choice = {expert, slot, scores[expert]}, sum += scores[expert], room[expert] = -INFINITY;
  }
  for (Choice& choice : std::span(choices, experts.top_k))
    choice.weight *= experts.factors[choice.expert] / (experts.renormalizes ? sum + experts.epsilon : 1);
}

}  // namespace

void run_expert(const Experts& experts, int number, ThreadPool& pool, Workspace& workspace, int count,
                const Projector::Source& inputs, float* outputs, const Projection* next) {
  const Expert& expert = experts.experts[number];
  const size_t inner = expert.out.inputs();
  float* gates = workspace.mixed.reserve(count * 2 * inner);
  const auto activated = [&](int line, float* room) {
    float* both = gates + line * 2 * inner;
    const float *gate = both, *factors = both + inner;
    if (experts.is_interleaved) {
      for (size_t i = 0; i < inner; ++i) room[i] = both[2 * i];
      for (size_t i = 0; i < inner; ++i) both[i] = both[2 * i + 1];
      gate = room;
      factors = both;
    }
    expert.in.first().kernels()->activate(gate, factors, inner, experts.activation, room);
    return room;
  };
  workspace.projector.project(pool, expert.in, count, 0, inputs, gates, &expert.out);
  workspace.projector.project(pool, expert.out, count, 0, activated, outputs, next);
}

void Step::run(const Mlp& mlp) {
  const size_t size = sublayer_->out.inputs(), outputs = sublayer_->in.outputs();
  const size_t layer_inputs = model_.layer_inputs.projection.outputs();
  project_in();
  project_out([&](int slot, float* room) {
    const float* factors = outputs >= 2 * size ? wide(slot) + size : nullptr;
    if (mlp.layer_input >= 0) factors = workspace_.layer_inputs.data() + slot * layer_inputs + mlp.layer_input * size;
    kernels_.activate(wide(slot), factors, size, mlp.activation, room);
    if (outputs > 2 * size) kernels_.scale(room, size, 1 / (1 + std::exp(-wide(slot)[2 * size])), 0);
    return room;
  });
}

// Each expert is read once, for all slots that have chosen it. A slot sums its experts in the order of their numbers.
void Step::run(const Experts& experts) {
  const size_t count = experts.experts.size(), top_k = experts.top_k;
  const auto router_input = [&](int slot, float* room) {
    const float* normed = input(slot, inner_ + slot * width_);
    if (experts.router_norm) experts.router_norm.apply(kernels_, hidden_ + slot * width_, width_, room);
    return experts.router_norm ? room : normed;
  };
  workspace_.projector.project(*pool_, sublayer_->in, slots_.size(), 0, router_input, wide_);
  std::vector<Choice> choices(slots_.size() * top_k);
  float* rooms = workspace_.scratch.reserve(pool_->size() * count);
  pool_->each(slots_.size(), [&](int slot, int thread) {
    choose(kernels_, experts, slot, wide(slot), rooms + thread * count, &choices[slot * top_k]);
    std::fill_n(narrow_ + slot * width_, width_, 0);
  });
  std::ranges::stable_sort(choices, {}, &Choice::expert);

  float* outputs = workspace_.lines.reserve(slots_.size() * width_);
  for (auto first = choices.begin(), end = first; first != choices.end(); first = end) {
    end = std::ranges::upper_bound(choices, first->expert, {}, &Choice::expert);
    const int lines = end - first;
    const auto inputs = [&](int line, float*) { return inner_ + first[line].slot * width_; };
    const Projection& next = end == choices.end() ? next_weights() : experts.experts[end->expert].in;
    run_expert(experts, first->expert, *pool_, workspace_, lines, inputs, outputs, &next);
    constexpr int kLines = 8;  // Fewer are not worth another thread.
    pool_->each(tasks_for(lines, kLines), [&](int task, int) {
      for (int line = task * kLines; line < std::min(lines, (task + 1) * kLines); ++line)
        kernels_.add(outputs + line * width_, width_, first[line].weight, narrow_ + first[line].slot * width_);
    });
  }
}

}  // namespace tidar
