#include "gguf.h"

#include <cstring>
#include <stdexcept>

namespace tidar {
namespace {

template <class Value>
Value read(const uint8_t* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float f16_at(const uint8_t* from) { return float_of(read<uint16_t>(from)); }

// Writes two words of levels, from the nibbles at `shift` in 16 bytes.
void put_nibbles(const uint8_t* from, int shift, uint8_t* to) {
  for (int word = 0; word < 2; ++word) {
    const uint64_t nibbles = read<uint64_t>(from + 8 * word) >> shift & 0x0f0f0f0f0f0f0f0f;
    const uint32_t bits = uint32_t(nibbles | nibbles >> 28);
    std::memcpy(to + 4 * word, &bits, 4);
  }
}

void set_zero(const uint8_t* scale, int zero, Group& group) {
  group.numbers[0] = read<uint16_t>(scale), group.numbers[1] = f16_of(-zero * f16_at(scale));
}

void read_q4_0(const uint8_t* block, Group* group) {
  set_zero(block, 8, *group);
  for (int half = 0; half < 2; ++half) put_nibbles(block + 2, 4 * half, group->levels + 8 * half);
}

void read_q8_0(const uint8_t* block, Group* group) {
  set_zero(block, 128, *group);
  for (int i = 0; i < kAffineGroup; ++i) group->levels[i] = block[2 + i] ^ 0x80;
}

// Q4_K and Q5_K start with two float16 factors, and 6 bits for each group's multiple of each.
void read_k_numbers(const uint8_t* block, Group* groups) {
  const float factors[] = {f16_at(block), -f16_at(block + 2)};
  for (int kind = 0; kind < 2; ++kind)
    for (int at = 0; at < 4; ++at) {
      const int early = block[4 + 4 * kind + at], late = (block[12 + at] >> 4 * kind & 15) | (early >> 6) << 4;
      groups[at].numbers[kind] = f16_of(factors[kind] * (early & 63));
      groups[4 + at].numbers[kind] = f16_of(factors[kind] * late);
    }
}

void read_q4_k(const uint8_t* block, Group* groups) {
  read_k_numbers(block, groups);
  for (int at = 0; at < 8; ++at)
    for (int half = 0; half < 2; ++half)
      put_nibbles(block + 16 + at / 2 * 32 + 16 * half, at % 2 * 4, groups[at].levels + 8 * half);
}

// Writes 32 levels. Their lowest four bits lie at `low_shift` in `low`, and the rest in `mask` at `high_shift`.
void put_bytes(const uint8_t* low, int low_shift, const uint8_t* high, int high_shift, int mask, uint8_t* to) {
  constexpr uint64_t kEach = 0x0101010101010101;
  for (int i = 0; i < kAffineGroup; i += 8) {
    const uint64_t bits = (read<uint64_t>(low + i) >> low_shift & 15 * kEach) |
                          (read<uint64_t>(high + i) >> high_shift & mask * kEach) << 4;
    std::memcpy(to + i, &bits, 8);
  }
}

void read_q5_k(const uint8_t* block, Group* groups) {
  read_k_numbers(block, groups);
  for (int at = 0; at < 8; ++at) put_bytes(block + 48 + at / 2 * 32, at % 2 * 4, block + 16, at, 1, groups[at].levels);
}

void read_q6_k(const uint8_t* block, Group* groups) {
  const float factor = f16_at(block + 208);
  for (int at = 0; at < 8; ++at) {
    const int half = at / 4, within = at % 4;
    put_bytes(block + 64 * half + within % 2 * 32, within / 2 * 4, block + 128 + 32 * half, 2 * within, 3,
              groups[at].levels);
    for (int run = 0; run < 2; ++run) groups[at].numbers[run] = f16_of(factor * int8_t(block[192 + 2 * at + run]));
  }
}

constexpr GgufType kTypes[] = {
    {"Q4_0", Format::affine4, 1, 18, read_q4_0},  {"Q8_0", Format::affine8, 1, 34, read_q8_0},
    {"Q4_K", Format::affine4, 8, 144, read_q4_k}, {"Q5_K", Format::affine8, 8, 176, read_q5_k},
    {"Q6_K", Format::split6, 8, 210, read_q6_k},
};

}  // namespace

std::span<const GgufType> gguf_types() { return kTypes; }

const GgufType& gguf_type(const std::string& name) {
  for (const GgufType& type : kTypes)
    if (name == type.name) return type;
  throw std::invalid_argument("The GGUF type " + name + " has no tile.");
}

}  // namespace tidar
