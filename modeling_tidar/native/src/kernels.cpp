// The table of one instruction set. The build names it in `TIDAR_SET`, and states its features in macros.
//
// All that this file includes lies in an unnamed namespace and uses no function from the C++ library. The linker keeps
// one copy of a shared inline function, and might keep the one with instructions that the machine lacks.
#include "kernels.h"

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/float_tile.h"
#include "kernels/int_tile.h"
#include "kernels/quantize.h"
#ifdef TIDAR_AMX
#include "kernels/amx_tile.h"
#endif

namespace tidar {
namespace {

// Calls `use` with the tile for weights in `format`.
template <class Use>
auto with_tile(Format format, Use use) {
  switch (format) {
    case Format::f32: return use(FloatTile<Format::f32>{});
    case Format::f16: return use(FloatTile<Format::f16>{});
    case Format::int8: return use(IntTile<Format::int8>{});
    case Format::int4: return use(IntTile<Format::int4>{});
#if defined(TIDAR_AMX)
    case Format::bf16: return use(AmxTile{});
#elif defined(TIDAR_BF16)
    case Format::bf16: return use(FloatTile<Format::bf16>{});
#endif
    default: return use(FloatTile<Format::exact_bf16>{});
  }
}

int slot_grain(Format format) {
  return with_tile(format, [](auto tile) { return tile.kGrain; });
}

size_t input_bytes(Format format, int slots, int columns) {
  return with_tile(format, [&](auto tile) { return tile.input_bytes(slots, columns); });
}

void pack(const float* values, int slot, const Inputs& inputs) {
  with_tile(inputs.format, [&](auto tile) { tile.pack(values, slot, inputs); });
}

void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs, const Ahead& ahead) {
  with_tile(weights.format, [&](auto tile) { tile.multiply(weights, first_row, inputs, outputs, ahead); });
}

}  // namespace

#define TIDAR_QUOTED(name) #name
#define TIDAR_NAME(name) TIDAR_QUOTED(name)

namespace sets {
extern const Kernels TIDAR_SET = {
    .name = TIDAR_NAME(TIDAR_SET),
    .queries = kQueries,
    .slot_grain = slot_grain,
    .input_bytes = input_bytes,
    .pack = pack,
    .multiply = multiply,
    .task_bytes = task_bytes,
    .quantize = quantize,
    .widen = widen,
    .normalize = normalize,
    .add = add,
    .activate = activate,
    .rotate = rotate,
    .scale = scale,
    .likeliest = likeliest,
    .maxima = maxima,
    .put_entry = put_entry,
    .get_entry = get_entry,
    .attend = attend,
};
}  // namespace sets
}  // namespace tidar
