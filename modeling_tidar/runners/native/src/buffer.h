// Memory that starts as zeros.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace tidar {

// Returns zeros that start on a cache line. On Linux large ones lie in huge pages, which are faster to read through.
std::shared_ptr<char> allocate(size_t bytes);

// Hands out memory for copies. One large piece can lie in huge pages, where many small ones could not.
class Arena {
 public:
  std::shared_ptr<char> take(size_t bytes) {
    bytes = (bytes + 63) / 64 * 64;
    if (bytes > size_ - used_) {
      const size_t size = std::max({bytes, std::min(4 * size_, size_t(1) << 28), size_t(1) << 20});
      memory_ = allocate(size), size_ = size, used_ = 0;
    }
    used_ += bytes;
    return {memory_, memory_.get() + used_ - bytes};
  }

 private:
  std::shared_ptr<char> memory_;
  size_t size_ = 0, used_ = 0;
};

// Working memory that is used again by later calls.
template <class Value>
class Buffer {
 public:
  // Returns room for `count` values. What it held before is lost if it has to grow.
  Value* reserve(size_t count) {
    if (count > capacity_) {
      capacity_ = 0, memory_.reset();
      memory_ = allocate(count * sizeof(Value)), capacity_ = count;
    }
    return data();
  }

  Value* data() const { return reinterpret_cast<Value*>(memory_.get()); }

 private:
  std::shared_ptr<char> memory_;
  size_t capacity_ = 0;
};

}  // namespace tidar
