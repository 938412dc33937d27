#include "buffer.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <cstdint>
#include <cstdlib>
#include <new>

namespace tidar {
namespace {

[[maybe_unused]] constexpr size_t kHugePage = size_t(2) << 20, kCacheLine = 64;

char* aligned(void* memory, size_t alignment) {
  return static_cast<char*>(memory) + (alignment - uintptr_t(memory) % alignment) % alignment;
}

}  // namespace

std::shared_ptr<char> allocate(size_t bytes) {
#ifdef __linux__
  if (bytes >= kHugePage) {
    const size_t size = bytes + kHugePage;
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    madvise(aligned(memory, kHugePage), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Mere advice, so it may fail.
    return {aligned(memory, kHugePage), [memory, size](char*) { munmap(memory, size); }};
  }
#endif
  void* memory = std::calloc(bytes + kCacheLine, 1);
  if (!memory) throw std::bad_alloc();
  return {aligned(memory, kCacheLine), [memory](char*) { std::free(memory); }};
}

}  // namespace tidar
