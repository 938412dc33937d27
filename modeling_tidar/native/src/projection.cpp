#include "projection.h"

#include <algorithm>

#include "checks.h"

namespace tidar {
namespace {

Inputs inputs_for(const Matrix& matrix, int slots, Buffer<char>& buffer) {
  const size_t bytes = matrix.kernels()->input_bytes(matrix.format(), slots, matrix.columns());
  return {buffer.reserve(bytes), matrix.format(), slots, matrix.columns()};
}

int tasks_of(const Matrix& matrix) { return tasks_for(matrix.rows(), kTaskRows); }

// One of a projection's tasks: its layer, its first row there, and where that layer's outputs start.
struct Task {
  const Linear* layer;
  int first_row, first_output;
};

Task find_task(const Projection& projection, int task) {
  Task found{projection.layers().data(), 0, 0};
  for (; task >= tasks_of(found.layer->weight); ++found.layer)
    task -= tasks_of(found.layer->weight), found.first_output += found.layer->weight.rows();
  found.first_row = task * kTaskRows;
  return found;
}

}  // namespace

Projection::Projection(std::vector<Linear> layers, Matrix down) : layers_(std::move(layers)), down_(std::move(down)) {
  require(!layers_.empty(), "A projection needs a layer.");
  const auto are_alike = [](const Matrix& one, const Matrix& other) {
    return one && one.kernels() == other.kernels() && one.columns() == other.columns();
  };
  require(!down_ || are_alike(down_, first()), "An update does not take the input of its layers.");
  for (const auto& [weight, bias, up] : layers_) {
    require(are_alike(weight, first()) && weight.format() == first().format(), "A projection's layers differ.");
    require(!bias.data || bias.size == weight.rows(), "A bias does not fit its layer.");
    require(!down_ || (up.kernels() == down_.kernels() && up.format() == layers_[0].up.format() &&
                       up.columns() == down_.rows() && up.rows() == weight.rows()),
            "An update does not fit its layer.");
    outputs_ = checked_size(size_t(outputs_) + weight.rows());
  }
}

bool Projection::fits(const Kernels& kernels, int inputs, int outputs) const {
  return *this && first().kernels() == &kernels && first().columns() == inputs && outputs_ == outputs;
}

void Projector::project(Team& team, const Projection& projection, int slots, int masks, const Source& source,
                        float* outputs) {
  if (!slots) return;
  const Matrix &first = projection.first(), &down = projection.down();
  const Kernels& kernels = *first.kernels();
  if (!down) masks = 0;

  const Inputs inputs = inputs_for(first, slots, inputs_);
  const bool shares_inputs = down.format() == first.format() && !first.is_quantized();
  Inputs mask_inputs = masks && !shares_inputs ? inputs_for(down, masks, mask_inputs_) : inputs;
  mask_inputs.slots = masks;
  const size_t room = round_up(first.columns(), 32);
  room_.reserve(team.size() * room);
  // Slots of one grain share cache lines, so one thread packs them. AMX has too few grains for that.
  const int grain = std::min(4, kernels.slot_grain(first.format()));
  team.each(tasks_for(slots, grain), [&](int task, int thread) {
    for (int slot = task * grain; slot < std::min(slots, (task + 1) * grain); ++slot) {
      const float* values = source(slot, room_.data() + thread * room);
      kernels.pack(values, slot, inputs);
      if (slot < masks && !shares_inputs) kernels.pack(values, slot, mask_inputs);
    }
  });

  int tasks = 0;
  for (const Linear& layer : projection.layers()) tasks += tasks_of(layer.weight);
  const size_t stride = projection.outputs(), rank = down.rows();
  float* low = low_.reserve(masks * rank);
  const int down_tasks = masks ? tasks_of(down) : 0;
  team.each(down_tasks + tasks, [&](int task, int) {
    if (task < down_tasks) return kernels.multiply(down.weights(), task * kTaskRows, mask_inputs, {low, rank, false});
    const auto [layer, row, output] = find_task(projection, task - down_tasks);
    const int rows = std::min(kTaskRows, layer->weight.rows() - row);
    for (int slot = 0; layer->bias.data && slot < slots; ++slot)
      kernels.widen(layer->bias, row, rows, outputs + slot * stride + output + row);
    kernels.multiply(layer->weight.weights(), row, inputs, {outputs + output, stride, layer->bias.data != nullptr});
  });
  if (!masks) return;

  const Inputs low_inputs = inputs_for(projection.layers()[0].up, masks, low_inputs_);
  for (int slot = 0; slot < masks; ++slot) kernels.pack(low + slot * rank, slot, low_inputs);
  team.each(tasks, [&](int task, int) {
    const auto [layer, row, output] = find_task(projection, task);
    kernels.multiply(layer->up.weights(), row, low_inputs, {outputs + output, stride, true});
  });
}

}  // namespace tidar
