// Products and the operations on one slot, against loops in double precision.
#include <algorithm>
#include <array>
#include <numbers>

#include "gguf.h"
#include "harness.h"
#include "projection.h"

namespace tidar {
namespace {

Numbers projected(const Projection& projection, const Numbers& inputs, int slots, int masks, int threads = 2) {
  Numbers outputs(size_t(slots) * projection.outputs(), NAN);
  const auto input_of = [&](int slot, float*) { return inputs.data() + slot * projection.first().columns(); };
  Projector projector;
  ThreadPool::run(
      threads, [&](ThreadPool& pool) { projector.project(pool, projection, slots, masks, input_of, outputs.data()); });
  return outputs;
}

Numbers product(const Numbers& weights, const Numbers& inputs, size_t columns) {
  Numbers outputs;
  for (size_t input = 0; input < inputs.size(); input += columns)
    for (size_t row = 0; row < weights.size(); row += columns) {
      double sum = 0;
      for (size_t i = 0; i < columns; ++i) sum += double(weights[row + i]) * inputs[input + i];
      outputs.push_back(sum);
    }
  return outputs;
}

double tolerance_of(Format format) {
  if (!is_quantized(format)) return 1e-5;
  switch (group_shape(format).bits) {
    case 3: return 0.3;
    case 4: return 0.15;
    case 5: return 0.07;
    case 6: return 0.04;
    default: return 0.025;
  }
}

constexpr Format kFormats[] = {Format::f32,    Format::f16,     Format::bf16,      Format::exact_bf16, Format::int8,
                               Format::int4,   Format::affine4, Format::affine5,   Format::affine8,    Format::split3,
                               Format::split6, Format::mxfp4,   Format::nonlinear4};

TEST(products_are_right_and_the_same_alone_as_among_others) {
  struct Shape {
    int rows, columns, slots;
  };
  for (Format format : kFormats)
    for (auto [rows, columns, slots] :
         {Shape{3, 8, 50}, {37, 72, 19}, {35, 43, 6}, {64, 64, 9}, {5, 136, 67}, {33, 2088, 3}}) {
      const Numbers weights = random_numbers(rows * columns), inputs = random_numbers(slots * columns);
      Numbers scales(columns);
      for (int i = 0; i < columns; ++i) scales[i] = 1 + i % 3 * 0.1f;
      const Projection projection({{matrix_of(kernels, weights, rows, format, scales), {}}});
      const Numbers found = projected(projection, inputs, slots, 0);
      EXPECT(distance(found, product(weights, inputs, columns)) < tolerance_of(format));
      for (int count = 1; count < std::min(slots, rows < 4 ? 50 : 3); ++count) {
        const Numbers last(inputs.end() - count * columns, inputs.end());
        EXPECT(have_same_bits(projected(projection, last, count, 0, 1), {found.end() - count * rows, found.end()}));
      }
    }
}

TEST(rows_are_read_as_products_see_them) {
  const Numbers weights = random_numbers(37 * 72), inputs = random_numbers(8 * 72), scales(72, 1.5f);
  for (Format format : kFormats) {
    const Matrix matrix = matrix_of(kernels, weights, 37, format, scales).rows_at({36, 0, 17, 5, 9});
    Numbers values(5 * 72);
    for (int row = 0; row < 5; ++row) matrix.read_row(row, &values[row * 72]);
    EXPECT(distance(values, {weights.end() - 72, weights.end()}) < tolerance_of(format));
    EXPECT(distance(projected(Projection({{matrix, {}}}), inputs, 8, 0), product(values, inputs, 72)) < 0.02);
  }
}

TEST(exact_bfloat16_weights_leave_the_inputs_unrounded) {
  const Numbers weights = random_numbers(8 * 32);
  Numbers inputs = random_numbers(32);
  for (float& input : inputs) input *= 1.0013f;
  const Projection projection({{matrix_of(kernels, weights, 8, Format::exact_bf16), {}}});
  EXPECT(distance(projected(projection, inputs, 1, 0), product(weights, inputs, 32)) < 1e-6);
}

// One value in a group turns into 64 of equal size, and so into the largest sums that integers can reach.
TEST(the_largest_integers_do_not_overflow) {
  Numbers weights(2 * 64), inputs(2 * 64);
  weights[0] = inputs[0] = 1, weights[64] = inputs[64] = -1;
  for (Format format : {Format::int8, Format::int4})
    EXPECT(distance(projected(Projection({{matrix_of(kernels, weights, 2, format), {}}}), inputs, 2, 0),
                    {1, -1, -1, 1}) < 0.01);
}

// Inputs that are whole numbers up to 127 lose nothing to rounding. Each type gets its lowest and its highest levels,
// with inputs of one sign, which gives the largest sums. And it gets random ones.
TEST(one_projection_mixes_all_gguf_types_and_loses_nothing) {
  constexpr int kRows = 19, kColumns = 256, kSlots = 7;
  Numbers inputs(kSlots * kColumns), values;
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = i % kAffineGroup ? int(rng() % 255) - 127 : 127;
  std::fill_n(inputs.begin(), kColumns, 127);
  std::fill_n(inputs.begin() + kColumns, kColumns, -127);
  std::vector<Linear> layers;
  for (const GgufType& type : gguf_types()) {
    const Matrix matrix = Matrix::quantized_at(kernels, type.format, kRows, kColumns, {},
                                               allocate(kernels.task_bytes(type.format, kColumns)));
    const Panels panels = matrix.panels();
    for (int row = 0; row < kRows; ++row) {
      std::vector<uint8_t> blocks(panels.groups() / type.groups * type.bytes);
      for (uint8_t& byte : blocks) byte = rng();
      type.read_row(blocks.data(), row, panels);
      for (int index = 0; index < panels.groups(); ++index) {
        Group group;
        panels.get(row, index, group);
        if (row < 3) std::ranges::fill(group.levels, std::array{0x00, 0x77, 0xff}[row]);
        // Random numbers may not be finite. These are between 1/128 and 2, in both float16 and bfloat16.
        for (uint16_t& number : group.numbers) number = 0x3c00 + rng() % 0x400;
        panels.put(row, index, group);
      }
      values.resize(values.size() + kColumns);
      matrix.read_row(row, &values.back() + 1 - kColumns);
    }
    layers.push_back({matrix, {}});
  }
  const Numbers found = projected(Projection(layers), inputs, kSlots, 0), expected = product(values, inputs, kColumns);
  for (size_t at = 0; at < found.size(); at += kRows)
    EXPECT(distance({&found[at], &found[at] + kRows}, {&expected[at], &expected[at] + kRows}) < 1e-4);
}

TEST(the_first_rows_of_a_quantized_matrix_share_its_memory) {
  const Numbers inputs = random_numbers(72);
  const Matrix matrix = matrix_of(kernels, random_numbers(70 * 72), 70, Format::split6), part = matrix.first_rows(37);
  const Numbers all = projected(Projection({{matrix, {}}}), inputs, 1, 0);
  EXPECT(part.weights().data == matrix.weights().data);
  EXPECT(have_same_bits(projected(Projection({{part, {}}}), inputs, 1, 0), {all.begin(), all.begin() + 37}));
  EXPECT(is_refused([&] { matrix.first_rows(71); }));
}

TEST(only_masks_get_the_update_and_all_get_the_bias) {
  constexpr int kRows = 35, kColumns = 24, kRank = 40;
  struct Case {
    Format weights, update;
    int slots, masks;
  };
  for (auto [stored, format, slots, masks] : {Case{Format::f16, Format::f32, 7, 5},
                                              {Format::int8, Format::int8, 11, 10},
                                              {Format::bf16, Format::bf16, 35, 5},
                                              {Format::exact_bf16, Format::exact_bf16, 70, 66},
                                              {Format::exact_bf16, Format::f32, 3, 1},
                                              {Format::f32, Format::bf16, 6, 5}}) {
    const Numbers weights = random_numbers(kRows * kColumns), bias = random_numbers(kRows);
    const Numbers down = random_numbers(kRank * kColumns, 0.2), up = random_numbers(kRows * kRank);
    const Numbers inputs = random_numbers(slots * kColumns);
    const Linear layer{matrix_of(kernels, weights, kRows, stored), vector_of(bias, Format::f16)};
    const Matrix up_matrix = matrix_of(kernels, up, kRows, format);
    const Numbers plain = product(weights, inputs, kColumns),
                  change = product(up, product(down, inputs, kColumns), kRank);
    Numbers expected;
    for (int slot = 0; slot < slots; ++slot)
      for (int row = 0; row < 2 * kRows; ++row) {
        const int index = slot * kRows + row % kRows;
        expected.push_back(plain[index] + bias[row % kRows] + (slot < masks ? change[index] : 0));
      }
    const Projection projection({layer, layer},
                                {{matrix_of(kernels, down, kRank, format), {up_matrix, up_matrix}, 1, true}});
    EXPECT(distance(projected(projection, inputs, slots, masks), expected) <
           (format == Format::bf16 ? 3e-3 : tolerance_of(format)));
  }
}

TEST(every_slot_gets_the_loras_of_adapters_and_the_same_bits_beside_masks) {
  constexpr int kRows = 35, kColumns = 24, kSlots = 21, kMasks = 6;
  for (auto [stored, format] : {std::pair{Format::f32, Format::f32},
                                {Format::exact_bf16, Format::exact_bf16},
                                {Format::bf16, Format::f32},
                                {Format::bf16, Format::bf16},
                                {Format::f16, Format::f16},
                                {Format::int8, Format::f32}}) {
    const Numbers weights = random_numbers(kRows * kColumns), inputs = random_numbers(kSlots * kColumns);
    const Numbers plain = product(weights, inputs, kColumns);
    Numbers expected;
    for (int at = 0; at < kSlots * 2 * kRows; ++at) expected.push_back(plain[at / (2 * kRows) * kRows + at % kRows]);
    std::vector<Lora> loras;
    const auto add = [&, format = format](int rank, int layer, float scale, bool is_for_masks) {
      const Numbers down = random_numbers(rank * kColumns, 0.2), up = random_numbers(kRows * rank);
      loras.push_back({matrix_of(kernels, down, rank, format), {{}, {}}, scale, is_for_masks});
      loras.back().ups[layer] = matrix_of(kernels, up, kRows, format);
      const Numbers change = product(up, product(down, inputs, kColumns), rank);
      for (int at = 0; at < (is_for_masks ? kMasks : kSlots) * kRows; ++at)
        expected[(at / kRows * 2 + layer) * kRows + at % kRows] += scale * change[at];
    };
    add(8, 0, 1, true), add(3, 0, 2.5, false), add(75, 1, -0.5, false), add(16, 0, 1, false);
    const Linear layer{matrix_of(kernels, weights, kRows, stored), {}};
    const Projection projection({layer, layer}, loras);
    const Numbers found = projected(projection, inputs, kSlots, kMasks);
    EXPECT(distance(found, expected) < (format == Format::bf16 ? 5e-3 : tolerance_of(stored)));
    const Numbers alone = projected(projection, {inputs.end() - kColumns, inputs.end()}, 1, 0, 1);
    EXPECT(have_same_bits(alone, {found.end() - 2 * kRows, found.end()}));
    EXPECT(is_refused([&] { Projection({layer, layer}, {loras[1], loras[0]}); }));
    EXPECT(is_refused([&] { Projection({layer}, {loras[1]}); }));
  }
}

TEST(a_slot_that_is_not_finite_spoils_itself_alone) {
  for (Format format : kFormats) {
    Numbers inputs = random_numbers(3 * 16);
    inputs[21] = NAN;
    const Numbers found =
        projected(Projection({{matrix_of(kernels, random_numbers(16), 1, format), {}}}), inputs, 3, 0);
    EXPECT(std::isfinite(found[0]) && std::isnan(found[1]) && std::isfinite(found[2]));
    if (!is_affine(format)) continue;
    inputs[21] = INFINITY;
    const Projection projection({{matrix_of(kernels, random_numbers(16), 1, format), {}}});
    EXPECT(!std::isfinite(projected(projection, inputs, 3, 0)[1]));
  }
}

TEST(activations_and_caps_are_accurate) {
  Numbers values = random_numbers(203, 4), found(203);
  values[0] = 200, values[1] = -200, values[2] = 0.001f;
  const auto matches = [&](auto function) {
    for (size_t i = 0; i < values.size(); ++i)
      if (!(std::abs(found[i] - function(double(values[i]))) <= 2e-6 * std::abs(values[i]))) return false;
    return true;
  };
  kernels.activate(values.data(), nullptr, 203, {Activation::silu}, found.data());
  EXPECT(matches([](double x) { return x / (1 + std::exp(-x)); }));
  kernels.activate(values.data(), nullptr, 203, {Activation::gelu_tanh}, found.data());
  EXPECT(matches(
      [](double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }));
  kernels.activate(values.data(), nullptr, 203, {Activation::gelu}, found.data());
  EXPECT(matches([](double x) { return x / 2 * (1 + std::erf(x / std::sqrt(2))); }));
  kernels.scale((found = values).data(), 203, 0.5, 5);
  EXPECT(matches([](double x) { return 5 * std::tanh(x / 10); }));
}

TEST(special_float16_values_are_widened) {
  const uint16_t halves[] = {0x0001, 0x83ff, 0x7bff, 0xfc00, 0x7e00};
  Numbers found(5);
  kernels.widen({reinterpret_cast<const char*>(halves), Format::f16, 5}, 0, 5, found.data());
  EXPECT(found[0] == 0x1p-24f && found[1] == -1023 * 0x1p-24f && found[2] == 65504);
  EXPECT(found[3] == -INFINITY && std::isnan(found[4]));
}

TEST(the_likeliest_token_is_the_first_largest_or_the_first_nan) {
  Numbers values = random_numbers(1700);
  for (int place : {1699, 1100, 600, 0}) {
    values[place] = 50;
    EXPECT(kernels.likeliest(values.data(), 1700) == place);
  }
  values[700] = values[1500] = NAN;
  EXPECT(kernels.likeliest(values.data(), 1700) == 700);
}

#ifdef __x86_64__
TEST(a_product_leaves_the_registers_of_amx_as_it_found_them) {
  if (kernels.name != std::string("amx")) return;
  alignas(64) char shapes[64] = {1}, found[64] = {};
  shapes[16] = 32, shapes[48] = 8;
  asm volatile("ldtilecfg %0" : : "m"(shapes));
  projected(Projection({{matrix_of(kernels, random_numbers(8), 1, Format::bf16), {}}}), random_numbers(8), 1, 0);
  asm volatile("sttilecfg %0\ntilerelease" : "=m"(found));
  EXPECT(std::equal(shapes, shapes + 64, found));
}
#endif

TEST(each_task_runs_once) {
  std::vector<int> counts(50);
  ThreadPool::run(4, [&](ThreadPool& pool) {
    for (int round = 0; round < 1000; ++round) pool.each(round % 50 + 1, [&](int task, int) { ++counts[task]; });
  });
  for (int task = 0; task < 50; ++task) EXPECT(counts[task] == 20 * (50 - task));
  EXPECT(is_refused([] { ThreadPool::run(2, [](ThreadPool&) { ThreadPool::run(0, {}); }); }));
}

}  // namespace
}  // namespace tidar
