#include "inputs.h"

#include "checks.h"

namespace tidar {

Inputs ProductInputs::start(const ThreadPool& pool, const Matrix& matrix, int slots) {
  const Kernels& kernels = *matrix.kernels();
  arrange_ = kernels.arranger(matrix.format());
  grains_ = tasks_for(slots, kernels.slot_grain(matrix.format()));
  bytes_ = kernels.input_bytes(matrix.format(), slots, matrix.columns());
  const size_t copies = !arrange_ ? 0 : is_shared() ? 1 : pool.size();
  if (arrange_) threads_.assign(pool.size(), {});
  return packed_ = {memory_.reserve((1 + copies) * bytes_), matrix.format(), slots, matrix.columns(), matrix.scales()};
}

void ProductInputs::finish(ThreadPool& pool) {
  if (arrange_ && is_shared())
    pool.each(grains_, [&](int grain, int) { arrange_(packed_, grain, packed_.data + bytes_); });
}

Inputs ProductInputs::for_thread(int thread) {
  if (!arrange_) return packed_;
  Inputs arranged = packed_;
  arranged.data += (is_shared() ? 1 : 1 + thread) * bytes_;
  if (!is_shared() && !threads_[thread].is_arranged) {
    for (int grain = 0; grain < grains_; ++grain) arrange_(packed_, grain, arranged.data);
    threads_[thread].is_arranged = true;
  }
  return arranged;
}

}  // namespace tidar
