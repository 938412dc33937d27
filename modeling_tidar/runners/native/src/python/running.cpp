// What Python runs a model with. Each call checks its sizes first, and those that compute release the GIL.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "../block.h"
#include "../cores.h"
#include "arrays.h"

namespace tidar {
namespace {

using namespace nb::literals;
using Ints = std::vector<int>;
using Spans = std::vector<std::tuple<int, FloatArray<2>, bool>>;
// A row's cache, start, tokens, parents, anchors, root, spans, settled tokens, angles and shift, as `Part` has them.
using PartArguments = std::tuple<Cache*, int, Ints, Ints, Ints, int, Spans, int, std::vector<FloatArray<3>>, int>;

thread_local double seconds_inside = 0;

// Runs `work` without the GIL, and counts its time.
void compute(int threads, const std::function<void(ThreadPool&)>& work) {
  nb::gil_scoped_release release;
  const double start = wall_seconds();
  ThreadPool::run(threads, work);
  seconds_inside += wall_seconds() - start;
}

std::vector<Angles> angles_of(const std::vector<FloatArray<3>>& tables) {
  std::vector<Angles> angles;
  for (const FloatArray<3>& table : tables) {
    require(table.shape(0) == 2, "A rotary table holds cosines and sines.");
    angles.push_back(
        {table.data(), table.data() + table.size() / 2, checked_size(table.shape(1)), checked_size(table.shape(2))});
  }
  return angles;
}

std::vector<Part> parts_of(const Model& model, const std::vector<PartArguments>& rows) {
  std::vector<Part> parts;
  for (const auto& [cache, start, tokens, parents, anchors, root, spans, settled, angles, shift] : rows) {
    parts.push_back({cache, start, tokens, parents, anchors, root, {}, settled, angles_of(angles), shift});
    for (const auto& [first, embeds, sees_itself] : spans) {
      require(embeds.shape(1) == size_t(model.width()), "The embeddings do not fit.");
      parts.back().spans.push_back({first, span_of(embeds), sees_itself});
    }
  }
  return parts;
}

auto run(Workspace& workspace, const Model& model, const std::vector<FloatArray<3>>& tables, int threads,
         const std::vector<PartArguments>& rows, const Ints& taps) {
  for (size_t after : taps) require(after <= model.sublayers.size(), "There is no such sublayer.");
  const std::vector<Part> parts = parts_of(model, rows);
  const std::vector<Angles> angles = angles_of(tables);
  Step step(model, parts, angles, workspace);
  const size_t wanted = step.slots().wanted().size(), masks = step.slots().masks();
  const size_t vocabulary = model.vocabulary(), width = model.width();
  Result logits(wanted * vocabulary), states(wanted * width), mask_states(masks * width);
  const size_t tokens = step.slots().size() - masks;
  Result tapped(tokens * taps.size() * width);
  std::vector<bool> are_finite;
  Ints top(wanted);
  compute(threads, [&](ThreadPool& pool) {
    are_finite = step.run(pool, logits.data(), mask_states.data(), {taps, tapped.data()});
    pool.each(wanted, [&](int line, int) {
      top[line] = model.kernels->likeliest(logits.data() + line * vocabulary, vocabulary);
      std::copy_n(step.state(line), width, states.data() + line * width);
    });
  });
  return std::tuple(logits.as_array({wanted, vocabulary}), top, states.as_array({wanted, width}),
                    mask_states.as_array({masks, width}), are_finite, tapped.as_array({tokens, taps.size() * width}));
}

// For the probe. Puts `stream`, if given, in the place of the embeddings, and runs the sublayers from `first` to `end`.
// Returns the residual stream after them or, if `first` is past the last, the logits. Masks come first in a stream.
NewArray run_sublayers(Workspace& workspace, const Model& model, const std::vector<FloatArray<3>>& tables, int threads,
                       const std::vector<PartArguments>& rows, size_t first, size_t end, const FloatArray<2>& stream) {
  const std::vector<Part> parts = parts_of(model, rows);
  const std::vector<Angles> angles = angles_of(tables);
  Step step(model, parts, angles, workspace);
  require(
      first <= end && end <= model.sublayers.size() && (!stream.is_valid() || stream.size() == step.stream().size()),
      "The sublayers or the stream do not fit.");
  const bool is_head = first == model.sublayers.size();
  const size_t lines = is_head ? step.slots().wanted().size() : step.slots().size();
  const size_t width = is_head ? model.vocabulary() : model.width();
  Result result(lines * width), mask_states(step.stream().size());
  compute(threads, [&](ThreadPool& pool) {
    step.embed(pool);
    std::ranges::copy(span_of(stream), step.stream().begin());
    step.run_sublayers(pool, first, end);
    is_head ? void(step.finish(pool, result.data(), mask_states.data()))
            : void(std::ranges::copy(step.stream(), result.data()));
  });
  return result.as_array({lines, width});
}

// For the probe. Finds the first experts from `sublayer` on, gives each a line of `inputs`, and returns their outputs.
NewArray run_experts(Workspace& workspace, const Model& model, size_t sublayer, const FloatArray<2>& inputs,
                     int threads) {
  const size_t count = inputs.shape(0), width = model.width();
  const Experts* experts = nullptr;
  while (!experts && sublayer < model.sublayers.size())
    experts = std::get_if<Experts>(&model.sublayers[sublayer++].work);
  require(experts && experts->experts.size() == count && inputs.shape(1) == width, "Each expert needs an input.");
  Result outputs(count * width);
  compute(threads, [&](ThreadPool& pool) {
    for (size_t expert = 0; expert < count; ++expert) {
      const auto input = [&](int, float*) { return inputs.data() + expert * width; };
      run_expert(*experts, expert, pool, workspace, 1, input, outputs.data() + expert * width);
    }
  });
  return outputs.as_array({count, width});
}

NewArray logits_of(Workspace& workspace, const Model& model, const FloatArray<2>& states, int threads) {
  const size_t count = checked_size(states.shape(0)), vocabulary = model.vocabulary(), width = model.width();
  require(states.shape(1) == width, "The states do not have the model's width.");
  Result logits(count * vocabulary);
  const auto state_of = [&](int line, float*) { return states.data() + line * width; };
  compute(threads,
          [&](ThreadPool& pool) { compute_logits(model, pool, workspace.projector, count, state_of, logits.data()); });
  return logits.as_array({count, vocabulary});
}

auto likely(const Model& model, const FloatArray<2>& logits, int count, int threads) {
  require(logits.shape(1) == size_t(model.vocabulary()) && count > 0, "The logits do not fit the model.");
  std::vector<Offer> offers(logits.shape(0));
  compute(threads, [&](ThreadPool& pool) {
    pool.each(checked_size(offers.size()), [&](int line, int) {
      offers[line] = likely_tokens(model, logits.data() + line * logits.shape(1), count);
    });
  });
  return offers;
}

// One projection by itself. The LoRA for masks applies where `is_mask` says so.
NewArray project(Workspace& workspace, const Projection& projection, const FloatArray<2>& inputs,
                 const Array<bool, 1>& is_mask, int threads) {
  const size_t count = checked_size(inputs.shape(0)), width = inputs.shape(1), outputs = projection.outputs();
  require(projection && width == size_t(projection.inputs()), "The inputs do not fit the projection.");
  require(!is_mask.is_valid() || is_mask.size() == count, "Each slot is a mask or a token.");
  Ints order(count);
  std::iota(order.begin(), order.end(), 0);
  const auto gets_update = [&](int slot) {
    return is_mask.is_valid() && projection.has_lora_for_masks() && is_mask(slot);
  };
  const int masks = std::stable_partition(order.begin(), order.end(), gets_update) - order.begin();
  Result result(count * outputs);
  float* lines = masks ? workspace.wide.reserve(count * outputs) : result.data();
  const auto input_of = [&](int line, float*) { return inputs.data() + order[line] * width; };
  compute(threads,
          [&](ThreadPool& pool) { workspace.projector.project(pool, projection, count, masks, input_of, lines); });
  for (size_t line = 0; masks && line < count; ++line)
    std::copy_n(lines + line * outputs, outputs, result.data() + order[line] * outputs);
  return result.as_array({count, outputs});
}

KvShape shape_of(const Cache& cache, size_t layer) {
  require(layer < cache.shapes().size(), "There is no such layer.");
  return cache.shapes()[layer];
}

void write_layer(Cache& cache, int layer, const FloatArray<4>& entries, int start) {
  const auto [heads, width] = shape_of(cache, layer);
  require(entries.shape(0) == 2 && entries.shape(1) == size_t(heads) && entries.shape(3) == size_t(width),
          "The cache is of a model with other sizes.");
  cache.write(layer, start, checked_size(entries.shape(2)), entries.data());
}

NewArray read_layer(const Cache& cache, int layer, size_t length, int threads) {
  require(length <= size_t(cache.capacity()), "The cache has no such entries.");
  const size_t heads = shape_of(cache, layer).heads, width = shape_of(cache, layer).width;
  Result entries(2 * heads * length * width);
  compute(threads, [&](ThreadPool& pool) { cache.read(pool, layer, length, entries.data()); });
  return entries.as_array({2, heads, length, width});
}

// Returns a page's own memory. Writing to it is only for a page that `reserve` has just made.
nb::ndarray<nb::numpy, uint8_t> page_of(const Cache& cache, int index) {
  const std::shared_ptr<char>& page = cache.page(index);
  const auto release = [](void* held) noexcept { delete static_cast<std::shared_ptr<char>*>(held); };
  return {page.get(), {cache.page_bytes()}, nb::capsule(new std::shared_ptr<char>(page), release)};
}

nb::bytes saved(const MixerState& state) {
  const std::vector<char> bytes = state.saved();
  return nb::bytes(bytes.data(), bytes.size());
}

void keep(Cache& cache, int start, const Ints& indices, int threads) {
  compute(threads, [&](ThreadPool& pool) { cache.keep(pool, start, indices); });
}

// A tree's first level passes the `known` tokens, and so starts the block again.
auto offer(Block& block, Workspace& workspace, const Ints& known, const Ints& parents, const Ints& tokens, int width,
           const Array<double, 1>& uniforms, float weight, int threads) {
  std::vector<Offer> offers;
  compute(threads, [&](ThreadPool& pool) {
    if (!known.empty()) block.start(pool, workspace, known);
    offers = block.offer(pool, workspace, parents, tokens, width, {span_of(uniforms), weight});
  });
  return offers;
}

// Does nothing but read a model's weights, which no step can beat.
void read_weights(const Model& model, int threads) {
  compute(threads, [&](ThreadPool& pool) { model.read_weights(pool); });
}

}  // namespace

void bind_running(nb::module_& module) {
  nb::class_<MixerState>(module, "MixerState")
      .def(nb::init<const MixerState&>())
      .def_prop_ro("settled", &MixerState::settled)
      .def("bytes", &MixerState::bytes)
      .def("usual_bytes", &MixerState::usual_bytes)
      .def("saved", &saved)
      .def("load", [](MixerState& state, const nb::bytes& bytes) { state.load({bytes.c_str(), bytes.size()}); });
  nb::class_<Cache>(module, "Cache")
      .def(nb::init<const Model&>(), "model"_a)
      .def_static("live_bytes", &Cache::live_bytes)
      .def_prop_rw(
          "state", [](Cache& cache) -> MixerState& { return cache.state; },
          [](Cache& cache, const MixerState& state) {
            require(state.shapes() == cache.state.shapes(), "The state is of another model.");
            cache.state = state;
          })
      .def("reserve", &Cache::reserve)
      .def("bytes", &Cache::bytes)
      .def("fits", &Cache::fits)
      .def_prop_ro("capacity", &Cache::capacity)
      .def_prop_ro("page_bytes", &Cache::page_bytes)
      .def("page", &page_of)
      .def("prefix", &Cache::prefix)
      .def("keep", &keep)
      .def("write", &write_layer)
      .def("read", &read_layer);
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<>())
      .def("run", &run)
      .def("run_sublayers", &run_sublayers, "model"_a, "tables"_a, "threads"_a, "rows"_a, "first"_a, "end"_a,
           "stream"_a.none())
      .def("run_experts", &run_experts)
      .def("logits", &logits_of)
      .def("project", &project, "projection"_a, "inputs"_a, "is_mask"_a.none(), "threads"_a);
  nb::class_<Block>(module, "Block")
      .def(
          "__init__",
          [](Block* self, std::shared_ptr<const Model> model, const FloatArray<2>& states) {
            new (self) Block(std::move(model), span_of(states));
          },
          "model"_a, "states"_a)
      .def("start_from", [](Block& block, const FloatArray<1>& state) { block.start_from(span_of(state)); })
      .def("offer", &offer, "workspace"_a, "known"_a, "parents"_a, "tokens"_a, "width"_a, "uniforms"_a.none(),
           "weight"_a, "threads"_a);
  module.attr("page_entries") = kPageEntries;
  module.def("likely_tokens", &likely);
  module.def("read_weights", &read_weights);
  module.def("seconds_inside", [] { return seconds_inside; });
}

}  // namespace tidar
