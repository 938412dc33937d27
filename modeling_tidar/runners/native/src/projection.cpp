#include "projection.h"

#include <algorithm>

#include "checks.h"

namespace tidar {
namespace {

// One of a projection's tasks: its layer, its index among the tasks of that layer, and where the layer's outputs start.
struct Task {
  const Linear* layer;
  int index, first_output;
};

Task find_task(const Projection& projection, int task) {
  Task found{projection.layers().data(), task, 0};
  for (; found.index >= found.layer->weight.tasks(); ++found.layer)
    found.index -= found.layer->weight.tasks(), found.first_output += found.layer->weight.rows();
  return found;
}

// Returns the weights of a task, or nothing if there is no such task.
Ahead memory_of(const Projection& projection, int task) {
  if (task >= projection.tasks()) return {};
  const Task found = find_task(projection, task);
  return found.layer->weight.memory_of(found.index);
}

Ahead first_memory(const ThreadPool& pool, const Projection& projection, int thread) {
  return memory_of(projection, pool.first_task(projection.tasks(), thread));
}

}  // namespace

Projection::Projection(std::vector<Linear> layers, Matrix down) : layers_(std::move(layers)), down_(std::move(down)) {
  require(!layers_.empty(), "A projection needs a layer.");
  const auto are_alike = [](const Matrix& one, const Matrix& other) {
    return one && one.kernels() == other.kernels() && one.columns() == other.columns();
  };
  require(!down_ || (are_alike(down_, first()) && down_.is_dense()),
          "An update does not take the input of its layers.");
  for (const auto& [weight, bias, up] : layers_) {
    const bool takes_same_inputs =
        weight.format() == first().format() || (is_affine(weight.format()) && is_affine(first().format()));
    require(are_alike(weight, first()) && takes_same_inputs, "A projection's layers differ.");
    require(!bias.data || bias.size == weight.rows(), "A bias does not fit its layer.");
    require(!down_ || (up.kernels() == down_.kernels() && up.format() == layers_[0].up.format() &&
                       up.columns() == down_.rows() && up.rows() == weight.rows() && up.is_dense()),
            "An update does not fit its layer.");
    outputs_ = checked_size(size_t(outputs_) + weight.rows());
    tasks_ += weight.tasks(), is_dense_ &= weight.is_dense();
  }
}

bool Projection::fits(const Kernels& kernels, int inputs, int outputs) const {
  return *this && first().kernels() == &kernels && first().columns() == inputs && outputs_ == outputs;
}

void Projector::project(ThreadPool& pool, const Projection& projection, int slots, int masks, const Source& source,
                        float* outputs, const Projection* next) {
  if (!slots) return;
  const Kernels& kernels = *projection.first().kernels();
  const Inputs inputs = inputs_.start(pool, projection.first(), slots);
  const Inputs low = masks && projection.down() ? low_inputs_.start(pool, projection.layers()[0].up, masks) : Inputs{};
  // Arranged inputs come in grains too large for `pack`, so `down` gets a turn of its own at them.
  const bool shares_inputs =
      low.slots && projection.down().format() == inputs.format && kernels.arranger(inputs.format);
  pack(pool, projection, source, inputs, shares_inputs ? Inputs{} : low);
  inputs_.finish(pool);
  if (shares_inputs) reduce(pool, projection, low);
  if (low.slots) low_inputs_.finish(pool);

  const size_t stride = projection.outputs(), task_bytes = projection.first().task_bytes();
  if (!projection.is_dense()) gathered_.reserve(pool.size() * task_bytes);
  pool.each(projection.tasks(), [&](int task, int thread) {
    Ahead ahead = memory_of(projection, task + 1);
    if (next && task + 1 == pool.first_task(projection.tasks(), thread + 1))
      ahead = masks && next->down() ? next->down().memory_of(0) : first_memory(pool, *next, thread);
    const auto [layer, index, output] = find_task(projection, task);
    const int row = index * kTaskRows, rows = std::min(kTaskRows, layer->weight.rows() - row);
    for (int slot = 0; layer->bias.data && slot < slots; ++slot)
      kernels.widen(layer->bias, row, rows, outputs + slot * stride + output + row);
    const Inputs arranged = inputs_.for_thread(thread);
    const Update update =
        low.slots ? Update{layer->up.weights(), low_inputs_.for_thread(thread), layer->up.memory_of(index + 1)}
                  : Update{};
    const bool adds = layer->bias.data;
    if (projection.is_dense())
      return kernels.multiply(layer->weight.weights(), row, arranged, {outputs + output, stride, adds}, ahead, update);
    const Weights gathered = layer->weight.gather(index, gathered_.data() + thread * task_bytes);
    kernels.multiply(gathered, 0, arranged, {outputs + output + row, stride, adds}, ahead, {});
    if (low.slots) kernels.multiply(update.weights, row, update.inputs, {outputs + output, stride, true}, {}, {});
  });
}

// Fills `low` with what `down` makes of the masks among `inputs_`. Threads that have no part in it arrange those.
void Projector::reduce(ThreadPool& pool, const Projection& projection, const Inputs& low) {
  const Matrix& down = projection.down();
  const size_t rank = down.rows();
  float* reduced = room_.reserve(low.slots * rank);
  pool.each(std::max(down.tasks(), pool.size()), [&](int task, int thread) {
    Inputs masks = inputs_.for_thread(thread);
    masks.slots = low.slots;
    if (task < down.tasks())
      down.kernels()->multiply(down.weights(), task * kTaskRows, masks, {reduced, rank, false},
                               first_memory(pool, projection, thread), {});
  });
  for (int mask = 0; mask < low.slots; ++mask) down.kernels()->pack(reduced + mask * rank, mask, low);
}

// Fills `inputs` from `source`, and `low` with what `down` makes of the masks' inputs.
void Projector::pack(ThreadPool& pool, const Projection& projection, const Source& source, const Inputs& inputs,
                     const Inputs& low) {
  const Kernels& kernels = *projection.first().kernels();
  const Matrix& down = projection.down();
  // Up to four slots share cache lines, so one thread packs them.
  const int grain = std::clamp(kernels.slot_grain(inputs.format), 2, 4);
  const size_t rank = down.rows(), room_size = round_up(inputs.columns + grain * rank, 32);
  const size_t mask_bytes = low.slots ? (kernels.input_bytes(down.format(), grain, inputs.columns) / 128 + 1) * 128 : 0;
  room_.reserve(pool.size() * room_size);
  mask_inputs_.reserve(pool.size() * 2 * mask_bytes);
  pool.each(tasks_for(inputs.slots, grain), [&](int task, int thread) {
    const int first = task * grain, masks = std::clamp(low.slots - first, 0, grain);
    Inputs mask_inputs{mask_inputs_.data() + thread * 2 * mask_bytes, down.format(), masks, inputs.columns,
                       down.scales()};
    float *room = room_.data() + thread * room_size, *reduced = room + inputs.columns;
    for (int slot = first; slot < std::min(inputs.slots, first + grain); ++slot) {
      const float* values = source(slot, room);
      kernels.pack(values, slot, inputs);
      if (slot < low.slots) kernels.pack(values, slot - first, mask_inputs);
    }
    if (const Arrange arrange = masks ? kernels.arranger(down.format()) : nullptr) {
      arrange(mask_inputs, 0, mask_inputs.data + mask_bytes);
      mask_inputs.data += mask_bytes;
    }
    for (int part = 0; masks && part < down.tasks(); ++part) {
      const Ahead ahead = part + 1 < down.tasks() ? down.memory_of(part + 1) : first_memory(pool, projection, thread);
      kernels.multiply(down.weights(), part * kTaskRows, mask_inputs, {reduced, rank, false}, ahead, {});
    }
    for (int mask = 0; mask < masks; ++mask) kernels.pack(reduced + mask * rank, first + mask, low);
  });
}

}  // namespace tidar
