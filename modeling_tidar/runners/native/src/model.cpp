#include "model.h"

#include <algorithm>

#include "checks.h"

namespace tidar {
namespace {

bool fits(const Norm& norm, int width) { return !norm || norm.gain.size == width; }

bool fits(const Branch& branch, const Model& model, int outputs, int inputs) {
  const int width = model.width();
  return branch.before && fits(branch.before, width) && branch.in.fits(*model.kernels, width, outputs) &&
         branch.out.fits(*model.kernels, inputs, width) && fits(branch.after, width);
}

template <class Visit>
void for_each_matrix(const Model& model, Visit visit) {
  for (const auto& layer : model.layers)
    for (const Projection* projection :
         {&layer.attention.in, &layer.attention.out, &layer.feed_forward.in, &layer.feed_forward.out})
      for (const Linear& linear : projection->layers()) visit(linear.weight);
  for (const Linear& linear : model.head.layers()) visit(linear.weight);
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

void Model::check() const {
  require(kernels, "A model needs an instruction set.");
  for (const Matrix* table : {&embeddings, &mask_embeddings, &guessing.head_rows})
    require(table->kernels() == kernels && !table->is_quantized() && table->columns() == width(),
            "The embeddings must be floating-point numbers, of the model's width.");
  require(kv_heads > 0 && heads >= kv_heads && heads % kv_heads == 0 && head_width > 0,
          "The numbers of heads do not fit.");
  require(cache_format == Format::f32 || cache_format == Format::bf16, "A cache holds float32 or bfloat16.");
  require(mask_limit > 0 && !layers.empty(), "A model needs positions and layers.");
  const int queries = checked_size(size_t(heads) * head_width), keys = kv_heads * head_width;
  for (const Layer& layer : layers) {
    const int inner = layer.feed_forward.in.outputs() / 2;
    require(fits(layer.attention, *this, queries + 2 * keys, queries), "An attention layer has the wrong sizes.");
    require(fits(layer.feed_forward, *this, 2 * inner, inner), "A feed-forward layer has the wrong sizes.");
    require(fits(layer.query_norm, head_width) && fits(layer.key_norm, head_width), "A norm does not fit the heads.");
    require(layer.window >= 0 && layer.rotary >= -1, "A layer's window or rotary table is negative.");
  }
  require(norm && fits(norm, width()) && head.fits(*kernels, width(), vocabulary()), "The head has the wrong sizes.");
  const auto& [rough_head, head_rows, mix, out] = guessing;
  require(rough_head.fits(*kernels, width(), std::min(rough_head.outputs(), vocabulary())) &&
              head_rows.rows() == vocabulary(),
          "The heads for guesses have the wrong sizes.");
  require(!mix || (mix.fits(*kernels, 3 * width(), mix.outputs()) && out.fits(*kernels, mix.outputs(), width())),
          "The previous-token head has the wrong sizes.");
}

}  // namespace tidar
