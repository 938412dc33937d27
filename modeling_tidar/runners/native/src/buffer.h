// Memory that starts as zeros.
#pragma once

#include <cstddef>
#include <memory>

namespace tidar {

// Returns zeros that start on a cache line. Large ones lie in huge pages, which are faster to read through.
std::shared_ptr<char> allocate(size_t bytes);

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
