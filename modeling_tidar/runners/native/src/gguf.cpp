#include "gguf.h"

#include <cstring>
#include <stdexcept>

#include "float16.h"

namespace tidar {
namespace {

constexpr uint64_t kEach = 0x0101010101010101;

template <class Value>
Value read(const uint8_t* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float f16_at(const uint8_t* from) { return float_of(read<uint16_t>(from)); }

// Returns, for each of 8 bytes, its `bits` bits from `shift` on.
uint64_t bits_at(const uint8_t* from, int shift, int bits) {
  return read<uint64_t>(from) >> shift & ((1 << bits) - 1) * kEach;
}

// Returns the 8 bits of a byte as 8 bytes.
uint64_t spread(uint8_t bits) { return ((bits * kEach & 0x8040201008040201) + 0x7f * kEach) >> 7 & kEach; }

// `eight(column)` returns the levels of the 8 columns from that one on, as bytes.
template <int bits>
void set_levels(Group& group, auto eight) {
  uint64_t levels[kAffineGroup / 8];
  for (int at = 0; at < kAffineGroup / 8; ++at) levels[at] = eight(8 * at);
  group.set_levels<bits>(reinterpret_cast<const uint8_t*>(levels));
}

// Most types have a group's first 16 columns in the lower halves of 16 bytes, and the others in the upper halves.
uint64_t nibbles_at(const uint8_t* bytes, int column) { return bits_at(bytes + column % 16, column / 16 * 4, 4); }

void set_nibbles(Group& group, const uint8_t* bytes) {
  set_levels<4>(group, [&](int column) { return nibbles_at(bytes, column); });
}

// Q5_0 and Q5_1 have each column's fifth bit, and then the nibbles.
void set_five_bits(Group& group, const uint8_t* bytes) {
  set_levels<5>(group, [&](int column) { return nibbles_at(bytes + 4, column) | spread(bytes[column / 8]) << 4; });
}

void set_zero(Group& group, const uint8_t* scale, int zero) {
  group.numbers[0] = read<uint16_t>(scale);
  group.numbers[1] = f16_of(-zero * f16_at(scale));
}

void read_q4_0(const uint8_t* block, Group* group) {
  set_zero(*group, block, 8);
  set_nibbles(*group, block + 2);
}

void read_q4_1(const uint8_t* block, Group* group) {
  std::memcpy(group->numbers, block, 4);
  set_nibbles(*group, block + 4);
}

void read_q5_0(const uint8_t* block, Group* group) {
  set_zero(*group, block, 16);
  set_five_bits(*group, block + 2);
}

void read_q5_1(const uint8_t* block, Group* group) {
  std::memcpy(group->numbers, block, 4);
  set_five_bits(*group, block + 4);
}

void read_q8_0(const uint8_t* block, Group* group) {
  set_zero(*group, block, 128);
  for (int i = 0; i < kAffineGroup; ++i) group->levels[i] = block[2 + i] ^ 0x80;
}

// The scale is 2^(exponent - 128), since the table has twice the values. The two smallest are subnormal.
void read_mxfp4(const uint8_t* block, Group* group) {
  const int exponent = block[0];
  group->numbers[0] = exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7;
  set_nibbles(*group, block + 1);
}

void read_iq4_nl(const uint8_t* block, Group* group) {
  group->numbers[0] = read<uint16_t>(block);
  set_nibbles(*group, block + 2);
}

void read_iq4_xs(const uint8_t* block, Group* groups) {
  for (int at = 0; at < 8; ++at) {
    const int low = block[4 + at / 2] >> at % 2 * 4 & 15, high = read<uint16_t>(block + 2) >> 2 * at & 3;
    groups[at].numbers[0] = f16_of(f16_at(block) * (low + 16 * high - 32));
    set_nibbles(groups[at], block + 8 + 16 * at);
  }
}

void read_q3_k(const uint8_t* block, Group* groups) {
  const float factor = f16_at(block + 108);
  for (int run = 0; run < 16; ++run) {
    const int low = block[96 + run % 8] >> run / 8 * 4 & 15, high = block[104 + run % 4] >> run / 4 * 2 & 3;
    groups[run / 2].numbers[run % 2] = f16_of(factor * (low + 16 * high - 32));
  }
  for (int at = 0; at < 8; ++at)
    set_levels<3>(groups[at], [&](int column) {
      return bits_at(block + 32 + at / 4 * 32 + column, at % 4 * 2, 2) | bits_at(block + column, at, 1) << 2;
    });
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
    set_levels<4>(groups[at], [&](int column) { return bits_at(block + 16 + at / 2 * 32 + column, at % 2 * 4, 4); });
}

void read_q5_k(const uint8_t* block, Group* groups) {
  read_k_numbers(block, groups);
  for (int at = 0; at < 8; ++at)
    set_levels<5>(groups[at], [&](int column) {
      return bits_at(block + 48 + at / 2 * 32 + column, at % 2 * 4, 4) | bits_at(block + 16 + column, at, 1) << 4;
    });
}

void read_q6_k(const uint8_t* block, Group* groups) {
  const float factor = f16_at(block + 208);
  for (int at = 0; at < 8; ++at) {
    const int half = at / 4, within = at % 4;
    const uint8_t *low = block + 64 * half + within % 2 * 32, *high = block + 128 + 32 * half;
    set_levels<6>(groups[at], [&](int column) {
      return bits_at(low + column, within / 2 * 4, 4) | bits_at(high + column, 2 * within, 2) << 4;
    });
    for (int run = 0; run < 2; ++run) groups[at].numbers[run] = f16_of(factor * int8_t(block[192 + 2 * at + run]));
  }
}

// Each type has a loop of its own, in which all sizes are constants. That is what makes a file load quickly.
template <Format format, int count, int bytes, auto read_block>
[[gnu::flatten]] void read_row(const uint8_t* blocks, int row, const Panels& panels) {
  GroupPlace place = panels.place_of(row, 0);
  for (const uint8_t* end = blocks + size_t(panels.groups()) / count * bytes; blocks < end; blocks += bytes) {
    Group groups[count];
    read_block(blocks, groups);
    for (const Group& group : groups) {
      place.put(group, group_shape(format));
      place.advance();
    }
  }
}

template <Format format, int count, int bytes, auto read_block>
constexpr GgufType type_of(const char* name) {
  return {name, format, count, bytes, read_row<format, count, bytes, read_block>};
}

constexpr GgufType kTypes[] = {
    type_of<Format::affine4, 1, 18, read_q4_0>("Q4_0"),
    type_of<Format::affine4, 1, 20, read_q4_1>("Q4_1"),
    type_of<Format::affine5, 1, 22, read_q5_0>("Q5_0"),
    type_of<Format::affine5, 1, 24, read_q5_1>("Q5_1"),
    type_of<Format::affine8, 1, 34, read_q8_0>("Q8_0"),
    type_of<Format::split3, 8, 110, read_q3_k>("Q3_K"),
    type_of<Format::affine4, 8, 144, read_q4_k>("Q4_K"),
    type_of<Format::affine5, 8, 176, read_q5_k>("Q5_K"),
    type_of<Format::split6, 8, 210, read_q6_k>("Q6_K"),
    type_of<Format::nonlinear4, 1, 18, read_iq4_nl>("IQ4_NL"),
    type_of<Format::nonlinear4, 8, 136, read_iq4_xs>("IQ4_XS"),
    type_of<Format::mxfp4, 1, 17, read_mxfp4>("MXFP4"),
};

}  // namespace

std::span<const GgufType> gguf_types() { return kTypes; }

const GgufType& gguf_type(const std::string& name) {
  for (const GgufType& type : kTypes)
    if (name == type.name) return type;
  throw std::invalid_argument("The GGUF type " + name + " has no tile.");
}

}  // namespace tidar
