#include "instructions.h"

#include <stdexcept>

#ifdef TIDAR_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tidar {
namespace sets {
extern const Kernels amx, avx512_bf16, avx512_vnni, avx512, avx2, neon, portable;
extern const Kernels emulated_amx, emulated_avx512_bf16, emulated_avx512_vnni, emulated_avx512;
}  // namespace sets

namespace {

#ifdef TIDAR_X86
// `__builtin_cpu_supports` needs a library that clang does not link on Windows.
bool has_bits(unsigned leaf, unsigned subleaf, int word, unsigned bits) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && (words[word] & bits) == bits;
}

// Whether the operating system saves these kinds of registers.
bool are_saved(unsigned kinds) {
  unsigned saved, upper;
  asm volatile("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  return (saved & kinds) == kinds;
}

// Linux lets a process use the tiles only after it has asked.
bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TilesAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return has_bits(7, 0, 3, kBf16TilesAndInt8) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> find_kernels() {
  std::vector<const Kernels*> found;
#ifdef TIDAR_X86
  constexpr unsigned kFmaXgetbvAvxAndF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
  constexpr unsigned kAvx512FDqBwAndVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
  const bool avx2 = has_bits(1, 0, 2, kFmaXgetbvAvxAndF16c) && are_saved(0x06) && has_bits(7, 0, 1, 1u << 5);
  const bool avx512 = avx2 && are_saved(0xe0) && has_bits(7, 0, 1, kAvx512FDqBwAndVl);
  const bool vnni = avx512 && has_bits(7, 0, 2, 1u << 11), bf16 = vnni && has_bits(7, 1, 0, 1u << 5);
  if (bf16 && may_use_amx()) found.push_back(&sets::amx);
  if (bf16) found.push_back(&sets::avx512_bf16);
  if (vnni) found.push_back(&sets::avx512_vnni);
  if (avx512) found.push_back(&sets::avx512);
  if (avx2) found.push_back(&sets::avx2);
#elif defined(TIDAR_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&sets::neon);
#elif defined(TIDAR_ARM) && defined(__APPLE__)
  found.push_back(&sets::neon);
#endif
  found.push_back(&sets::portable);
#ifdef TIDAR_EMULATE
  found.insert(found.end(),
               {&sets::emulated_amx, &sets::emulated_avx512_bf16, &sets::emulated_avx512_vnni, &sets::emulated_avx512});
#endif
  return found;
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> found = find_kernels();
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : available_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("This machine has no instruction set named " + name + ".");
}

KeptTileShapes::KeptTileShapes() {
#ifdef TIDAR_X86
  if (available_kernels()[0] == &sets::amx) asm volatile("sttilecfg %0" : "=m"(shapes_));
#endif
}

// Where there were no shapes, this releases the registers.
KeptTileShapes::~KeptTileShapes() {
#ifdef TIDAR_X86
  if (available_kernels()[0] == &sets::amx) asm volatile("ldtilecfg %0" : : "m"(shapes_));
#endif
}

}  // namespace tidar
