// The inputs of a product, on their way from being packed to being multiplied.
#pragma once

#include <vector>

#include "buffer.h"
#include "matrix.h"
#include "thread_pool.h"

namespace tidar {

// Some tiles need them arranged in between. A few slots are arranged by each thread for itself, since that is quicker
// than getting them from another core. Many are arranged once, by all threads together.
class ProductInputs {
 public:
  // Returns where to pack the inputs of `matrix`.
  Inputs start(const ThreadPool& pool, const Matrix& matrix, int slots);
  // To be called when all are packed.
  void finish(ThreadPool& pool);
  // Returns them as `multiply` takes them.
  Inputs for_thread(int thread);

 private:
  struct alignas(128) Progress {
    bool is_arranged = false;
  };
  bool is_shared() const { return grains_ > 4; }

  Inputs packed_;
  Arrange arrange_ = nullptr;
  int grains_ = 0;
  size_t bytes_ = 0;
  Buffer<char> memory_;  // The packed inputs, and then their arranged copies.
  std::vector<Progress> threads_;
};

}  // namespace tidar
