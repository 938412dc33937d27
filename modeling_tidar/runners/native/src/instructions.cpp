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
// Linux lets a process use the tiles only after it has asked.
bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kBf16TilesAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<const Kernels*> find_kernels() {
  std::vector<const Kernels*> found;
#ifdef TIDAR_X86
  // These also check that the operating system saves the registers. Every CPU with AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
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
