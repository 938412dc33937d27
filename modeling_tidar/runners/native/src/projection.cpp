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

// Returns the `up` of any layer that a LoRA changes, or nothing if there is none. They all take the same inputs.
const Matrix* any_up(const Lora& lora) {
  const auto found = std::ranges::find_if(lora.ups, [](const Matrix& up) { return bool(up); });
  return found == lora.ups.end() ? nullptr : &*found;
}

// Asks for the start of some memory. The CPU goes on by itself once that is read.
void prefetch(const Ahead& ahead) {
  for (size_t at = 0; at < std::min<size_t>(ahead.bytes, 4096); at += 64) __builtin_prefetch(ahead.data + at, 0, 2);
}

bool are_alike(const Matrix& one, const Matrix& other) {
  return one && one.kernels() == other.kernels() && one.columns() == other.columns();
}

}  // namespace

Projection::Projection(std::vector<Linear> layers, std::vector<Lora> loras)
    : layers_(std::move(layers)), loras_(std::move(loras)) {
  require(!layers_.empty(), "A projection needs a layer.");
  for (const auto& [weight, bias] : layers_) {
    const bool takes_same_inputs =
        weight.format() == first().format() || (is_affine(weight.format()) && is_affine(first().format()));
    require(are_alike(weight, first()) && takes_same_inputs, "A projection's layers differ.");
    require(!bias.data || bias.size == weight.rows(), "A bias does not fit its layer.");
    outputs_ = checked_size(size_t(outputs_) + weight.rows());
    tasks_ += weight.tasks();
    make_room_for(weight);
  }
  for (const Lora& lora : loras_) check(lora);
}

void Projection::check(const Lora& lora) {
  require(!lora.is_for_masks || &lora == loras_.data(), "Only the first LoRA may be for masks.");
  require(are_alike(lora.down, first()) && !lora.down.scales(), "A LoRA does not take the input of its layers.");
  require(lora.ups.size() == layers_.size() && any_up(lora), "A LoRA does not name its layers.");
  require(lora.is_for_masks || !(lora.down.is_quantized() || any_up(lora)->is_quantized()),
          "An adapter's LoRA cannot be quantized.");
  make_room_for(lora.down);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Matrix& up = lora.ups[index];
    if (!up) continue;
    require(up.kernels() == lora.down.kernels() && up.format() == any_up(lora)->format() && !up.scales() &&
                up.columns() == lora.down.rows() && up.rows() == layers_[index].weight.rows(),
            "A LoRA does not fit its layer.");
    make_room_for(up);
  }
}

void Projection::make_room_for(const Matrix& matrix) {
  if (!matrix.is_dense()) gathered_bytes_ = std::max(gathered_bytes_, matrix.task_bytes());
}

bool Projection::fits(const Kernels& kernels, int inputs, int outputs) const {
  return *this && first().kernels() == &kernels && first().columns() == inputs && outputs_ == outputs;
}

void Projector::project(ThreadPool& pool, const Projection& projection, int slots, int masks, const Source& source,
                        float* outputs, const Projection* next) {
  if (!slots) return;
  const Kernels& kernels = *projection.first().kernels();
  const Inputs inputs = inputs_.start(pool, projection.first(), slots);
  const std::span<const Lora> loras = projection.loras_for(masks);
  if (reduced_.size() < loras.size()) reduced_.resize(loras.size());
  for (size_t at = 0; at < loras.size(); ++at) {
    const Lora& lora = loras[at];
    reduced_[at].slots = lora.is_for_masks ? masks : slots;
    reduced_[at].lines.reserve(size_t(reduced_[at].slots) * lora.down.rows());
    // Arranged inputs come in grains too large for `pack`, so `down` gets a turn of its own at them.
    reduced_[at].shares_inputs = lora.down.format() == inputs.format && kernels.arranger(inputs.format);
  }
  const bool changes_masks = masks && projection.has_lora_for_masks();
  if (changes_masks) packed_masks_ = mask_inputs_.start(pool, *any_up(loras[0]), masks);
  if (projection.gathered_bytes()) gathered_.reserve(pool.size() * projection.gathered_bytes());
  pack(pool, projection, loras, source, inputs);
  inputs_.finish(pool);
  for (size_t at = 0; at < loras.size(); ++at)
    if (reduced_[at].shares_inputs) reduce(pool, projection, loras[at], reduced_[at]);
  if (changes_masks) mask_inputs_.finish(pool);

  const size_t stride = projection.outputs();
  const std::span<const Lora> next_loras = next ? next->loras_for(masks) : std::span<const Lora>();
  pool.each(projection.tasks(), [&](int task, int thread) {
    Ahead ahead = memory_of(projection, task + 1);
    if (next && task + 1 == pool.first_task(projection.tasks(), thread + 1))
      ahead = next_loras.empty() ? first_memory(pool, *next, thread) : next_loras[0].down.memory_of(0);
    const auto [layer, index, output] = find_task(projection, task);
    const int row = index * kTaskRows, rows = std::min(kTaskRows, layer->weight.rows() - row);
    for (int slot = 0; layer->bias.data && slot < slots; ++slot)
      kernels.widen(layer->bias, row, rows, outputs + slot * stride + output + row);
    const Inputs arranged = inputs_.for_thread(thread);
    const Outputs results{outputs + output, stride, layer->bias.data != nullptr};
    const size_t place = layer - projection.layers().data(), first_adapter = changes_masks ? 1 : 0;
    for (size_t at = first_adapter; at < loras.size(); ++at)
      if (const Matrix& up = loras[at].ups[place]) prefetch(up.memory_of(index));

    const Matrix* mask_up = changes_masks && loras[0].ups[place] ? &loras[0].ups[place] : nullptr;
    if (mask_up && mask_up->is_dense() && layer->weight.is_dense()) {
      const Update update{mask_up->weights(), mask_inputs_.for_thread(thread), mask_up->memory_of(index + 1)};
      kernels.multiply(layer->weight.weights(), row, arranged, results, ahead, update);
    } else {
      multiply(projection, thread, layer->weight, index, arranged, results, ahead);
      if (mask_up)
        multiply(projection, thread, *mask_up, index, mask_inputs_.for_thread(thread), {results.data, stride, true},
                 {});
    }
    for (size_t at = first_adapter; at < loras.size(); ++at)
      if (const Matrix& up = loras[at].ups[place]) {
        const auto [weights, first] = rows_of(projection, thread, up, index);
        kernels.add_narrow(weights, first, reduced_[at].lines.data(), slots, results.data + row, stride);
      }
  });
}

Projector::Rows Projector::rows_of(const Projection& projection, int thread, const Matrix& matrix, int task) {
  if (matrix.is_dense()) return {matrix.weights(), task * kTaskRows};
  return {matrix.gather(task, gathered_.data() + thread * projection.gathered_bytes()), 0};
}

void Projector::multiply(const Projection& projection, int thread, const Matrix& matrix, int task, const Inputs& inputs,
                         const Outputs& outputs, const Ahead& ahead) {
  const auto [weights, first] = rows_of(projection, thread, matrix, task);
  const Outputs shifted{outputs.data + task * kTaskRows - first, outputs.stride, outputs.adds};
  matrix.kernels()->multiply(weights, first, inputs, shifted, ahead, {});
}

// Makes `count` lines of `reduced`, from the slot `first` on, ready for the LoRA's `ups`.
void Projector::finish(const Lora& lora, const Reduced& reduced, int first, int count) {
  const Kernels& kernels = *lora.down.kernels();
  const size_t rank = lora.down.rows();
  for (int slot = first; slot < first + count; ++slot) {
    float* line = reduced.lines.data() + slot * rank;
    if (lora.scale != 1) kernels.scale(line, rank, lora.scale, 0);
    if (lora.is_for_masks) kernels.pack(line, slot, packed_masks_);
  }
}

// Fills `reduced` from `inputs_`. Threads that have no part in it arrange those.
void Projector::reduce(ThreadPool& pool, const Projection& projection, const Lora& lora, const Reduced& reduced) {
  pool.each(std::max(lora.down.tasks(), pool.size()), [&](int task, int thread) {
    Inputs inputs = inputs_.for_thread(thread);
    inputs.slots = reduced.slots;
    if (task < lora.down.tasks())
      multiply(projection, thread, lora.down, task, inputs, {reduced.lines.data(), size_t(lora.down.rows()), false},
               first_memory(pool, projection, thread));
  });
  finish(lora, reduced, 0, reduced.slots);
}

// Fills `inputs` from `source`, and `reduced_` for each of `loras` that does not share those.
void Projector::pack(ThreadPool& pool, const Projection& projection, std::span<const Lora> loras, const Source& source,
                     const Inputs& inputs) {
  const Kernels& kernels = *projection.first().kernels();
  // Up to four slots share cache lines, so one thread packs them.
  constexpr int kMostSlots = 4;
  const int grain = std::clamp(kernels.slot_grain(inputs.format), 2, kMostSlots);
  size_t down_bytes = 0;
  for (const Lora& lora : loras)
    down_bytes = std::max(down_bytes, (kernels.input_bytes(lora.down.format(), grain, inputs.columns) / 128 + 1) * 128);
  const size_t line = round_up(inputs.columns, 32), room_size = grain * line;
  room_.reserve(pool.size() * room_size);
  down_inputs_.reserve(pool.size() * 2 * down_bytes);
  pool.each(tasks_for(inputs.slots, grain), [&](int task, int thread) {
    const int first = task * grain;
    float* room = room_.data() + thread * room_size;
    const float* values[kMostSlots] = {};
    for (int slot = 0; slot < std::min(inputs.slots - first, grain); ++slot) {
      values[slot] = source(first + slot, room + slot * line);
      kernels.pack(values[slot], first + slot, inputs);
    }
    Inputs down_inputs;  // The next LoRA reads them too, if it can.
    for (size_t at = 0; at < loras.size(); ++at) {
      const Matrix& down = loras[at].down;
      const int count = std::min(reduced_[at].slots - first, grain);
      if (count <= 0 || reduced_[at].shares_inputs) continue;
      if (down_inputs.slots != count || down_inputs.format != down.format()) {
        down_inputs = {down_inputs_.data() + thread * 2 * down_bytes, down.format(), count, inputs.columns};
        for (int slot = 0; slot < count; ++slot) kernels.pack(values[slot], slot, down_inputs);
        if (const Arrange arrange = kernels.arranger(down.format())) {
          arrange(down_inputs, 0, down_inputs.data + down_bytes);
          down_inputs.data += down_bytes;
        }
      }
      const Ahead after =
          at + 1 < loras.size() ? loras[at + 1].down.memory_of(0) : first_memory(pool, projection, thread);
      const Outputs lines{reduced_[at].lines.data() + size_t(first) * down.rows(), size_t(down.rows()), false};
      for (int part = 0; part < down.tasks(); ++part)
        multiply(projection, thread, down, part, down_inputs, lines,
                 part + 1 < down.tasks() ? down.memory_of(part + 1) : after);
      finish(loras[at], reduced_[at], first, count);
    }
  });
}

}  // namespace tidar
