#include "model.h"

#include <algorithm>

#include "checks.h"

namespace tidar {
namespace {

template <class Visit>
void for_each_matrix(const Model& model, Visit visit) {
  const auto visit_all = [&](const Projection& projection) {
    for (const Linear& linear : projection.layers()) visit(linear.weight);
    for (const Lora& lora : projection.loras_for(0)) {
      if (lora.down.is_dense()) visit(lora.down);
      for (const Matrix& up : lora.ups)
        if (up && up.is_dense()) visit(up);
    }
  };
  for (const Sublayer& sublayer : model.sublayers) {
    visit_all(sublayer.in), visit_all(sublayer.out);
    if (const Experts* experts = std::get_if<Experts>(&sublayer.work))
      for (int index = 0; index < experts->top_k; ++index)
        visit_all(experts->experts[index].in), visit_all(experts->experts[index].out);
  }
  visit_all(model.layer_inputs.projection), visit_all(model.head);
}

}  // namespace

size_t Model::bytes() const {
  size_t bytes = 0;
  for_each_matrix(*this, [&](const Matrix& matrix) { bytes += matrix.bytes(); });
  return bytes;
}

void Model::read_weights(ThreadPool& pool) const {
  std::vector<const Matrix*> matrices;
  for_each_matrix(*this, [&](const Matrix& matrix) { matrices.push_back(&matrix); });
  pool.each(matrices.size(), [&](int task, int) {
    // One byte of each cache line, from four places at once, keeps the most requests in flight.
    const volatile char* data = matrices[task]->weights().data;
    const size_t quarter = matrices[task]->bytes() / 4;
    for (size_t at = 0; at < quarter; at += 64)
      for (int part = 0; part < 4; ++part) (void)data[part * quarter + at];
  });
}

Model::Model(Description description) : Description(std::move(description)), kernels(embeddings.kernels()) {
  const auto is_table = [&](const Matrix& table, int columns) {
    return kernels && table.kernels() == kernels && table.columns() == columns;
  };
  require(is_table(embeddings, width()) && is_table(mask_embeddings, width()) &&
              (!positions || is_table(positions, width())),
          "The embeddings must have the model's width.");
  require(cache_format == Format::f32 || cache_format == Format::bf16, "A cache holds float32 or bfloat16.");
  require(mask_limit > 0 && !sublayers.empty() && !sublayers[0].is_parallel, "A model needs positions and layers.");
  const int inputs = layer_inputs.projection.outputs();
  require(!inputs || (is_table(layer_inputs.table, inputs) && layer_inputs.table.rows() >= vocabulary() &&
                      layer_inputs.projection.fits(*kernels, width(), inputs) && layer_inputs.norm.fits(inputs)),
          "The inputs of the layers have the wrong sizes.");
  for (const Sublayer& sublayer : sublayers) add(sublayer);
  require(norm.fits(width()) && head.fits(*kernels, width(), vocabulary()), "The head has the wrong sizes.");
  const auto& [rough_head, head_rows, mix, out] = guessing;
  require(!rough_head || (rough_head.fits(*kernels, width(), std::min(rough_head.outputs(), vocabulary())) &&
                          is_table(head_rows, width()) && head_rows.rows() == vocabulary()),
          "The heads for guesses have the wrong sizes.");
  require(!mix || (mix.fits(*kernels, 3 * width(), mix.outputs()) && out.fits(*kernels, mix.outputs(), width())),
          "The previous-token head has the wrong sizes.");
}

Model Model::with_loras(const std::map<size_t, std::vector<Lora>>& loras) const {
  Description description = *this;
  std::vector<Projection*> projections;
  for (Sublayer& sublayer : description.sublayers) projections.insert(projections.end(), {&sublayer.in, &sublayer.out});
  projections.insert(projections.end(), {&description.head, &description.layer_inputs.projection});
  for (const auto& [index, added] : loras) {
    require(index < projections.size(), "There is no such projection.");
    std::vector<Lora> all = projections[index]->loras();
    all.insert(all.end(), added.begin(), added.end());
    *projections[index] = Projection(projections[index]->layers(), std::move(all));
  }
  return Model(std::move(description));
}

// Checks a sublayer, and notes what a row must remember for it.
void Model::add(const Sublayer& sublayer) {
  sublayer.check(*kernels, width());
  mixers.push_back(mixer_shapes.size());
  const auto note = [&]<class Work>(const Work& work) {
    if constexpr (std::is_same_v<Work, Attention>) {
      const KvShape shape{work.kv_heads, work.head_width};
      if (work.keys) kv_shapes.push_back(shape);
      require(size_t(work.kv_layer) < kv_shapes.size() && kv_shapes[work.kv_layer] == shape &&
                  (!work.keys || size_t(work.kv_layer) + 1 == kv_shapes.size()),
              "An attention layer does not fit its layer of the KV cache.");
    } else if constexpr (std::is_same_v<Work, Mlp>) {
      require((work.layer_input + 1) * int64_t(sublayer.out.inputs()) <= layer_inputs.projection.outputs(),
              "A layer has no input of its own.");
    } else if constexpr (std::is_same_v<Work, ShortConv>) {
      mixer_shapes.push_back({work.history(), work.channels, 0, 0});
    } else if constexpr (std::is_base_of_v<Recurrence, Work>) {
      mixer_shapes.push_back({work.history(), work.channels + work.keys() + work.values() + work.heads,
                              work.heads * tasks_for(work.value_width, kStripColumns), work.key_width});
    }
  };
  std::visit(note, sublayer.work);
}

}  // namespace tidar
