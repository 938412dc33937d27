// The table of one instruction set. The build names it in `TIDAR_SET`, and states its features in macros.
//
// All that this file includes lies in an unnamed namespace and uses no function from the C++ library. The linker keeps
// one copy of a shared inline function, and might keep the one with instructions that the machine lacks.
#include "kernels.h"

#include "kernels/affine_tile.h"
#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/float_tile.h"
#include "kernels/int_tile.h"
#include "kernels/narrow.h"
#include "kernels/quantize.h"
#include "kernels/recurrence.h"
#ifdef TIDAR_AMX
#include "kernels/amx_attention.h"
#include "kernels/amx_float_tile.h"
#include "kernels/amx_int_tile.h"
#elif defined(TIDAR_NEON)
#include "kernels/neon_tile.h"
#endif

namespace tidar {
namespace {

// Arm has a loop of its own over the panels of a quantized `Tile`.
template <class Tile>
#ifdef TIDAR_NEON
using Tuned = NeonTile<Tile>;
#else
using Tuned = Tile;
#endif

// Calls `use` with the tile for weights in `format`.
template <class Use>
auto with_tile(Format format, const Use& use) {
  switch (format) {
    case Format::f32: return use(FloatTile<Format::f32>{});
    case Format::f16: return use(FloatTile<Format::f16>{});
    case Format::affine4: return use(Tuned<AffineTile<Format::affine4>>{});
    case Format::affine5: return use(Tuned<AffineTile<Format::affine5>>{});
    case Format::affine8: return use(Tuned<AffineTile<Format::affine8>>{});
    case Format::split3: return use(Tuned<AffineTile<Format::split3>>{});
    case Format::split6: return use(Tuned<AffineTile<Format::split6>>{});
    case Format::mxfp4: return use(Tuned<AffineTile<Format::mxfp4>>{});
    case Format::nonlinear4: return use(Tuned<AffineTile<Format::nonlinear4>>{});
#ifdef TIDAR_AMX
    case Format::int8: return use(AmxIntTile<Format::int8>{});
    case Format::int4: return use(AmxIntTile<Format::int4>{});
    case Format::bf16: return use(AmxFloatTile<1>{});
    default: return use(AmxFloatTile<3>{});
#else
    case Format::int8: return use(Tuned<IntTile<Format::int8>>{});
    case Format::int4: return use(Tuned<IntTile<Format::int4>>{});
#ifdef TIDAR_BF16
    case Format::bf16: return use(FloatTile<Format::bf16>{});
#endif
    default: return use(FloatTile<Format::exact_bf16>{});
#endif
  }
}

// Calls `use` with the attention for a cache in `format`.
template <class Use>
auto with_attention(Format format, Use use) {
  if (format == Format::f32) return use(OnlineAttention<Lines<Format::f32>>{});
#ifdef TIDAR_AMX
  return use(AmxPages{});
#elif defined(TIDAR_BF16)
  return use(OnlineAttention<PairedLines>{});
#else
  return use(OnlineAttention<Lines<Format::bf16>>{});
#endif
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

Arrange arranger(Format format) {
  return with_tile(format, [](auto tile) -> Arrange {
    if constexpr (requires { tile.arrange; }) return tile.arrange;
    return nullptr;
  });
}

void multiply(const Weights& weights, int first_row, const Inputs& inputs, const Outputs& outputs, const Ahead& ahead,
              const Update& update) {
  with_tile(weights.format, [&](auto tile) {
    if constexpr (requires { tile.multiply(weights, first_row, inputs, outputs, ahead, update); })
      if (update.weights.format == weights.format)
        return tile.multiply(weights, first_row, inputs, outputs, ahead, update);
    tile.multiply(weights, first_row, inputs, outputs, ahead);
    if (update.inputs.slots)
      multiply(update.weights, first_row, update.inputs, {outputs.data, outputs.stride, true}, update.ahead, {});
  });
}

size_t task_bytes(Format format, int columns) {
  return with_tile(format, [&](auto tile) -> size_t {
    if constexpr (requires { tile.panel_bytes(columns); }) return kTaskRows / kPanelRows * tile.panel_bytes(columns);
    return 0;
  });
}

QueryCounts queries(Format format) {
  return with_attention(format, [](auto attention) { return QueryCounts{attention.kTileQueries, attention.kQueries}; });
}

size_t scratch_floats(Format format, int width, int entries, int fresh) {
  return with_attention(format, [&](auto attention) { return attention.scratch_floats(width, entries, fresh); });
}

void put_entry(const Entries& entries, int index, const float* key, const float* value) {
  with_attention(entries.format, [&](auto attention) { attention.put(entries, index, key, value); });
}

void get_entry(const Entries& entries, int index, float* key, float* value) {
  with_attention(entries.format, [&](auto attention) { attention.get(entries, index, key, value); });
}

void attend(const Entries& entries, const Query* queries, int count, float factor, float cap, float* scratch,
            size_t stride) {
  with_attention(entries.format,
                 [&](auto attention) { attention.attend(entries, queries, count, factor, cap, scratch, stride); });
}

}  // namespace

#define TIDAR_QUOTED(name) #name
#define TIDAR_NAME(name) TIDAR_QUOTED(name)

namespace sets {
extern const Kernels TIDAR_SET = {
    .name = TIDAR_NAME(TIDAR_SET),
    .lanes = kLanes,
    .has_signed_bytes = IntTile<Format::int8>::kZero == 0,
    .slot_grain = slot_grain,
    .input_bytes = input_bytes,
    .pack = pack,
    .arranger = arranger,
    .multiply = multiply,
    .add_narrow = add_narrow,
    .task_bytes = task_bytes,
    .quantize = quantize,
    .widen = widen,
    .normalize = normalize,
    .add = add,
    .activate = activate,
    .add_products = add_products,
    .recur = recur,
    .rotate = rotate,
    .scale = scale,
    .likeliest = likeliest,
    .maxima = maxima,
    .queries = queries,
    .scratch_floats = scratch_floats,
    .put_entry = put_entry,
    .get_entry = get_entry,
    .attend = attend,
};
}  // namespace sets
}  // namespace tidar
