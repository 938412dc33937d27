// Attention against a loop in double precision, and whole steps against each other.
#include <algorithm>

#include "block.h"
#include "checks.h"
#include "harness.h"
#include "instructions.h"

namespace tidar {
namespace {

constexpr int kWidth = 22, kHeadWidth = 72, kVocabulary = 37, kPositions = 128;

// The cache of one head, with room for `capacity` entries. What has not been written is NaN.
struct Head {
  const Kernels& kernels;
  int capacity;
  std::vector<std::shared_ptr<char>> memory;
  std::vector<char*> pages;
  Entries entries;

  Head(const Kernels& kernels, Format format, int width, int capacity) : kernels(kernels), capacity(capacity) {
    const size_t bytes = kPageEntries * round_up(width, kHeadGrain) * bytes_of(format);
    for (int first = 0; first < capacity; first += kPageEntries) {
      pages.push_back(memory.emplace_back(allocate(2 * bytes)).get());
      std::fill_n(pages.back(), 2 * bytes, 0xff);
    }
    entries = {pages.data(), bytes, format, width};
  }

  void attend(const std::vector<Query>& queries, float scale, float cap) const {
    int shared = capacity;
    for (const Query& query : queries) shared = std::min(shared, query.sight.shared);
    const size_t stride = kernels.scratch_floats(entries.format, entries.width, capacity, capacity - shared);
    Numbers scratch(kernels.queries(entries.format).most * stride, NAN);
    kernels.attend(entries, queries.data(), queries.size(), scale, cap, scratch.data(), stride);
  }
};

TEST(attention_sees_what_it_should) {
  constexpr int kEntries = 160;
  const std::vector<int> extras = {141, 150, 159};
  const Sight sights[] = {{0, 140, 3, extras.data()}, {77, 139, 0, nullptr},       {141, 140, 3, extras.data()},
                          {0, 1, 0, nullptr},         {40, 126, 3, extras.data()}, {128, 126, 3, extras.data()}};
  for (Format format : {Format::f32, Format::bf16})
    for (int count = 1; count <= kernels.queries(format).most; count += 1 + count / 4) {
      const Head head(kernels, format, kHeadWidth, kEntries);
      const Numbers keys = random_numbers(kEntries * kHeadWidth), values = random_numbers(keys.size());
      for (int i = 0; i < kEntries; ++i)
        kernels.put_entry(head.entries, i, &keys[i * kHeadWidth], &values[i * kHeadWidth]);
      const Numbers inputs = random_numbers(count * kHeadWidth);
      Numbers found(inputs.size()), expected(inputs.size());
      std::vector<Query> queries;
      for (int q = 0; q < count; ++q) {
        const Sight& sight = sights[q % 6];
        queries.push_back({&inputs[q * kHeadWidth], &found[q * kHeadWidth], sight});
        double total = 0, sums[kHeadWidth] = {};
        for (int index = sight.first; index < sight.shared + sight.extra_count; ++index) {
          const int at = kHeadWidth * (index < sight.shared ? index : extras[index - sight.shared]);
          double score = 0;
          for (int i = 0; i < kHeadWidth; ++i) score += 0.25 * inputs[q * kHeadWidth + i] * keys[at + i];
          const double weight = std::exp(3 * std::tanh(score / 3));
          total += weight;
          for (int i = 0; i < kHeadWidth; ++i) sums[i] += weight * values[at + i];
        }
        for (int i = 0; i < kHeadWidth; ++i) expected[q * kHeadWidth + i] = sums[i] / total;
      }
      head.attend(queries, 0.25, 3);
      const std::string name = kernels.name;
      const bool rounds_weights = format == Format::bf16 && (name.ends_with("amx") || name.ends_with("bf16"));
      EXPECT(distance(found, expected) < (rounds_weights ? 3e-3 : 1e-5));
    }
}

// Each query takes a random path among the fresh entries. Alone, it finds that path as one chain in another cache.
TEST(attention_gives_the_same_bits_in_a_tree_as_in_a_chain) {
  for (Format format : {Format::f32, Format::bf16})
    for (int trial = 0; trial < 12; ++trial) {
      const int width = 1 + rng() % 40, cached = rng() % 140, total = cached + 1 + rng() % (trial % 2 ? 9 : 150);
      const int count = 1 + rng() % std::min(kernels.queries(format).most, 15),
                window = trial % 3 ? total : 1 + rng() % 70;
      const Numbers keys = random_numbers(total * width), values = random_numbers(total * width);
      const Numbers inputs = random_numbers(count * width);
      const Head tree(kernels, format, width, total);
      for (int i = 0; i < total; ++i) kernels.put_entry(tree.entries, i, &keys[i * width], &values[i * width]);
      Numbers found(inputs.size()), expected(inputs.size());
      std::vector<std::vector<int>> extras(count);
      std::vector<Query> queries;
      for (int q = 0; q < count; ++q) {
        const int shared = cached + 1 + rng() % (total - cached) / 2;
        for (int entry = shared + 1; entry < total; ++entry)
          if (rng() % 4) extras[q].push_back(entry);
        const int length = shared + extras[q].size(), first = std::max(0, length - window);
        const float sink = q % 2 ? 1 : -INFINITY;
        queries.push_back(
            {&inputs[q * width], &found[q * width], {first, shared, length - shared, extras[q].data()}, sink});
        const Head chain(kernels, format, width, length);
        for (int i = 0; i < length; ++i) {
          const int at = width * (i < shared ? i : extras[q][i - shared]);
          kernels.put_entry(chain.entries, i, &keys[at], &values[at]);
        }
        chain.attend({{&inputs[q * width], &expected[q * width], {first, length, 0, nullptr}, sink}}, 0.5, 0);
      }
      tree.attend(queries, 0.5, 0);
      EXPECT(std::ranges::all_of(found, [](float value) { return std::isfinite(value); }));
      EXPECT(have_same_bits(found, expected));
    }
}

// A model with every feature, whose weights are the same for any instruction set and format.
//
// A random sublayer's output can be near 0, and a norm would then magnify its rounding without limit. So the norms of
// outputs have a large epsilon.
std::shared_ptr<Model> random_model(const Kernels& kernels, Format format) {
  rng.seed(1);
  const auto matrix = [&](int rows, int columns, Format stored) {
    return matrix_of(kernels, random_numbers(rows * columns, 1 / std::sqrt(columns)), rows, stored);
  };
  const auto projection = [&](int rows, int columns) {
    const Linear layer{matrix(rows, columns, format), vector_of(random_numbers(rows), Format::bf16)};
    const Matrix up = matrix(rows, 8, format);
    return Projection({layer}, {{matrix(8, columns, format), {up}, 1, true}});
  };
  const auto norm = [&](int width, bool centers = false) {
    return Norm{width,
                vector_of(random_numbers(width, 0.1), Format::f16),
                vector_of(random_numbers(width, 0.1), Format::f32),
                1,
                1e-6,
                centers};
  };
  const auto output_norm = [&](int width) {
    Norm damped = norm(width);
    damped.epsilon = 10;
    return damped;
  };
  const auto convolution = [&](int channels) {
    return Convolution{channels, vector_of(random_numbers(3 * channels), Format::f32),
                       vector_of(random_numbers(channels), Format::bf16)};
  };
  Description model;
  model.embeddings = matrix(kVocabulary, kWidth, Format::bf16), model.mask_embeddings = matrix(3, kWidth, Format::f32);
  model.token_scale = 2, model.input_scale = 1.5, model.logit_scale = 2, model.logit_cap = 30, model.mask_limit = 100;
  model.positions = matrix(kPositions, kWidth, Format::f32);
  model.layer_inputs = {matrix(kVocabulary, 10, Format::bf16), projection(10, kWidth), norm(5)};
  model.cache_format = format == Format::f32 ? format : Format::bf16;
  const auto add = [&](int outputs, const auto& work, int inner, bool is_parallel = false) {
    model.sublayers.push_back({norm(kWidth, is_parallel),
                               projection(outputs, kWidth),
                               work,
                               inner ? projection(kWidth, inner) : Projection(),
                               output_norm(kWidth),
                               is_parallel,
                               {},
                               0.5,
                               0.9});
  };
  for (int layer : {0, 1, 2}) {
    Attention attention;
    attention.heads = 2, attention.kv_heads = 1, attention.head_width = kHeadWidth, attention.kv_layer = layer > 0;
    attention.queries = {0, kHeadWidth}, attention.query_norm = norm(layer ? kHeadWidth : 2 * kHeadWidth);
    (layer < 2 ? attention.keys : attention.gates) = {2 * kHeadWidth, kHeadWidth};
    attention.values = {3 * kHeadWidth, kHeadWidth}, attention.key_norm = attention.value_norm = norm(kHeadWidth);
    attention.rotary = layer ? 0 : -1, attention.window = layer ? 3 : 0, attention.scale = 0.2, attention.cap = 20;
    attention.sees_spans = layer > 0;
    attention.sinks = vector_of(random_numbers(2), Format::bf16);
    add(4 * kHeadWidth, attention, 2 * kHeadWidth);
  }
  add(17, Mlp{{Activation::gelu}}, 8, true);
  add(5, Mlp{{Activation::gelu_tanh}, 1}, 5);
  Experts experts;
  for (int expert = 0; expert < 5; ++expert) experts.experts.push_back({projection(18, kWidth), projection(kWidth, 9)});
  experts.activation = {Activation::clamped, 1.7, 2}, experts.factors = Numbers(5, 1);
  experts.is_interleaved = true;
  // With all experts chosen, rounding cannot change the choice.
  experts.top_k = format == Format::int4 ? 2 : 5;
  add(5, experts, 0);
  add(3 * 11, ShortConv{convolution(11)}, 11);
  const auto recurrence = [&] {
    return Recurrence{convolution(2 * 6 + 2 * 70), 2, 1, 6, 70, {-1, 0}, {0, 1}, output_norm(70)};
  };
  add(152 + 140 + 4, DeltaNet{recurrence()}, 140);
  add(152 + 140 + 2, Mamba2{recurrence(), {1, 2}}, 140);
  model.norm = norm(kWidth), model.head = projection(kVocabulary, kWidth);
  model.guessing = {model.head, model.embeddings, projection(2 * kWidth, 3 * kWidth), projection(kWidth, 2 * kWidth)};
  return std::make_shared<Model>(model);
}

struct Ran {
  Numbers logits, states;
  std::vector<bool> are_finite;

  Numbers line(int index) const { return {&logits[index * kVocabulary], &logits[index * kVocabulary] + kVocabulary}; }
};

struct RotaryTable {
  static constexpr int kPairs = 7;
  Numbers cosines = Numbers(kPositions * kPairs), sines = cosines;

  RotaryTable() {
    for (size_t i = 0; i < sines.size(); ++i) cosines[i] = std::cos(i), sines[i] = std::sin(i);
  }
  Angles lines(int first, int count) const { return {&cosines[first * kPairs], &sines[first * kPairs], count, kPairs}; }
};

Ran run(const Model& model, const std::vector<Part>& parts, int threads = 2) {
  const RotaryTable table;
  const std::vector<Angles> angles = {table.lines(0, kPositions)};
  Workspace workspace;
  Step step(model, parts, angles, workspace);
  Ran ran{Numbers(step.slots().wanted().size() * kVocabulary), Numbers(step.slots().masks() * kWidth), {}};
  ThreadPool::run(threads,
                  [&](ThreadPool& pool) { ran.are_finite = step.run(pool, ran.logits.data(), ran.states.data()); });
  return ran;
}

Part chain(Cache& cache, int start, const std::vector<int>& tokens, const std::vector<int>& anchors = {}) {
  Part part{&cache, start, tokens, {}, anchors, 0, {}, start};
  for (int index = 0; index < int(tokens.size()); ++index) part.parents.push_back(index - 1);
  return part;
}

TEST(any_layout_gives_the_same_bits) {
  for (Format format : {Format::f32, Format::bf16, Format::int4}) {
    const auto model = random_model(kernels, format);
    std::vector<int> text(36);
    for (int& token : text) token = rng() % kVocabulary;
    Cache whole(*model), stepped(*model), other(*model);
    const Ran expected = run(*model, {chain(whole, 0, text, {33})}, 1);

    Part prompt = chain(stepped, 0, {text.begin(), text.begin() + 30});
    prompt.settled = 25;
    run(*model, {prompt});
    // The path branches before position 32, where AMX starts a new page.
    const Part tree{&stepped, 30, {text[30], 5, 6, text[31], 7, text[32], text[33]}, {-1, 0, 1, 0, 3, 3, 5}, {2, 6}, 0,
                    {},       30};
    const Ran found = run(*model, {chain(other, 0, {1, 2}), tree});
    EXPECT(have_same_bits(found.line(2 + 6), expected.line(33)));
    EXPECT(have_same_bits({found.states.begin() + 3 * kWidth, found.states.end()}, expected.states));
    EXPECT(found.are_finite == std::vector<bool>(2, true));
    ThreadPool::run(2, [&](ThreadPool& pool) { stepped.keep(pool, 30, {0, 3, 5, 6}); });
    stepped.reserve(34, 1000);
    EXPECT(have_same_bits(run(*model, {chain(stepped, 34, {text[34]})}).logits, expected.line(34)));

    Numbers entries(2 * 35 * kHeadWidth);
    for (int layer : {0, 1}) {
      ThreadPool::run(2, [&](ThreadPool& pool) { stepped.read(pool, layer, 35, entries.data()); });
      other.write(layer, 0, 35, entries.data());
    }
    other.state = stepped.state;
    Part unsettled = chain(other, 35, {text[35]});
    unsettled.settled = 34;
    EXPECT(have_same_bits(run(*model, {unsettled}).logits, expected.line(35)));
  }
}

TEST(a_span_takes_the_place_of_its_tokens_embeddings) {
  const auto model = random_model(kernels, Format::f32);
  const std::vector<int> text = {3, 1, 4, 1, 5};
  Numbers embeds(2 * kWidth);
  for (int line : {0, 1}) model->embeddings.read_row(text[2 + line], &embeds[line * kWidth]);
  for (float& value : embeds) value *= model->token_scale;
  Cache cache(*model), same(*model), other(*model);
  const Ran expected = run(*model, {chain(cache, 0, text)});
  Part part = chain(same, 0, text);
  part.spans = {{2, embeds}};
  EXPECT(have_same_bits(run(*model, {part}).logits, expected.logits));

  embeds[kWidth] += 1;
  part.cache = &other;
  const Ran found = run(*model, {part});
  for (int index = 0; index < 5; ++index)
    EXPECT(have_same_bits(found.line(index), expected.line(index)) == (index < 3));
}

TEST(a_span_sees_itself_past_the_window_and_only_where_a_sublayer_allows_it) {
  const auto model = random_model(kernels, Format::f32);
  const Numbers embeds(5 * kWidth);
  Cache cache(*model);
  Part part = chain(cache, 0, std::vector(8, 1));
  part.spans = {{2, embeds, true}};
  const Slots slots(*model, {part});
  Attention attention;
  attention.window = 3;
  for (bool sees_spans : {false, true})
    for (int index = 0; index < 8; ++index) {
      attention.sees_spans = sees_spans;
      const Sight sight = slots.sight(index, attention);
      EXPECT(sight.first == std::max(0, index - 2) && !sight.extra_count);
      EXPECT(sight.shared == (sees_spans && index >= 2 && index < 7 ? 7 : index + 1));
    }
}

TEST(a_span_that_sees_itself_gives_the_same_bits_in_any_call_that_holds_it) {
  for (Format format : {Format::f32, Format::bf16}) {
    const auto model = random_model(kernels, format);
    const Numbers embeds = random_numbers(40 * kWidth);
    Cache whole(*model), stepped(*model), other(*model);
    Part all = chain(whole, 0, std::vector(70, 1)), middle = chain(stepped, 20, std::vector(45, 1));
    all.spans = {{25, embeds, true}}, middle.spans = {{5, embeds, true}};
    const Ran expected = run(*model, {all});
    run(*model, {chain(stepped, 0, std::vector(20, 1))});
    const Ran found = run(*model, {middle, chain(other, 0, {1, 2}, {1})});
    for (int index = 0; index < 45; ++index) EXPECT(have_same_bits(found.line(index), expected.line(20 + index)));
    EXPECT(have_same_bits(run(*model, {chain(stepped, 65, {1})}).logits, expected.line(65)));
  }
}

TEST(tokens_with_their_own_angles_turn_as_shifted_ones_do) {
  const auto model = random_model(kernels, Format::f32);
  const RotaryTable table;
  const auto ran = [&](int shift, const std::vector<Angles>& angles) {
    Cache cache(*model);
    Part part = chain(cache, 0, {3, 1, 4, 1, 5}, {4});
    part.shift = shift, part.angles = angles;
    return run(*model, {part});
  };
  const Ran shifted = ran(9, {}), mixed = ran(9, {table.lines(9, 3)}), with_own = ran(-4, {table.lines(9, 5)});
  EXPECT(have_same_bits(mixed.logits, shifted.logits) && have_same_bits(mixed.states, shifted.states));
  EXPECT(have_same_bits(with_own.logits, shifted.logits));
  EXPECT(distance(with_own.states, shifted.states) > 1e-4);  // Masks follow the shift alone.
}

TEST(bad_spans_and_angles_are_refused) {
  const auto model = random_model(kernels, Format::f32);
  const Numbers embeds(2 * kWidth);
  const RotaryTable table;
  const std::function<void(Part&)> faults[] = {
      [&](Part& part) { part.spans = {{-1, embeds}}; },
      [&](Part& part) { part.spans = {{2, embeds}}; },
      [&](Part& part) { part.spans = {{1, embeds, true}}, part.parents[2] = 0; },
      [](Part& part) { part.shift = -1; },
      [](Part& part) { part.shift = kPositions - 2; },
      [&](Part& part) { part.angles = {table.lines(0, 2)}, part.angles[0].pairs -= 1; },
  };
  for (const auto& fault : faults) {
    Cache cache(*model);
    Part part = chain(cache, 0, {1, 2, 3});
    fault(part);
    EXPECT(is_refused([&] { run(*model, {part}); }));
  }
}

TEST(rows_share_pages_until_they_write) {
  const auto model = random_model(kernels, Format::f32);
  std::vector<int> text(100);
  for (int i = 0; i < 100; ++i) text[i] = i * 7 % kVocabulary;
  const size_t before = Cache::live_bytes();
  Cache alone(*model), original(*model);
  const Ran expected = run(*model, {chain(alone, 0, text)});
  run(*model, {chain(original, 0, {text.begin(), text.begin() + 90})});
  const auto pages = [&] { return (Cache::live_bytes() - before) / original.page_bytes(); };
  Cache twin = original.prefix(70);
  twin.state.load(original.state.saved());
  EXPECT(pages() == 4 && twin.bytes() + original.bytes() == 2 * original.page_bytes());
  EXPECT(have_same_bits(run(*model, {chain(twin, 70, {text[70], 1, 2, 3})}).line(0), expected.line(70)));
  EXPECT(pages() == 5 && twin.page(0) == original.page(0));
  EXPECT(have_same_bits(run(*model, {chain(original, 90, {text[90]})}).logits, expected.line(90)));
  const std::vector<char> saved = original.state.saved();
  EXPECT(is_refused([&] { twin.state.load({saved.data(), saved.size() - 1}); }));
}

TEST(all_instruction_sets_agree) {
  const auto exact = random_model(kernels_named("portable"), Format::f32);
  for (auto [format, tolerance] : {std::pair{Format::f32, 1e-5}, {Format::bf16, 0.03}, {Format::int8, 0.1}}) {
    const auto model = random_model(kernels, format);
    for (int first = 0; first < 5; ++first) {
      Cache one(*exact), other(*model);
      const Ran expected = run(*exact, {chain(one, 0, {first, 1, 4, 1, 5}, {4})});
      const Ran found = run(*model, {chain(other, 0, {first, 1, 4, 1, 5}, {4})});
      EXPECT(distance(found.logits, expected.logits) < tolerance);
      EXPECT(distance(found.states, expected.states) < tolerance);
    }
  }
}

TEST(bad_parts_are_refused) {
  const auto model = random_model(kernels, Format::f32);
  Cache cache(*model), foreign(*random_model(kernels, Format::bf16));
  cache.reserve(0, kPositions);
  const std::function<void(Part&)> faults[] = {
      [](Part& part) { part.cache = nullptr; },    [&](Part& part) { part.cache = &foreign; },
      [](Part& part) { part.start = -1; },         [](Part& part) { part.start = kPositions - 1; },
      [](Part& part) { part.start = 1 << 30; },    [](Part& part) { part.tokens[1] = kVocabulary; },
      [](Part& part) { part.tokens[0] = -1; },     [](Part& part) { part.tokens = part.parents = {}; },
      [](Part& part) { part.parents[1] = 1; },     [](Part& part) { part.parents[0] = -2; },
      [](Part& part) { part.parents.pop_back(); }, [](Part& part) { part.anchors = {2}; },
      [](Part& part) { part.root = 3; },           [](Part& part) { part.settled = 3; },
      [](Part& part) { part.settled = -1; },       [](Part& part) { part.settled = 1, part.parents[1] = -1; },
  };
  for (const auto& fault : faults) {
    Part part = chain(cache, 0, {1, 2});
    fault(part);
    EXPECT(is_refused([&] { run(*model, {part}); }));
  }
  EXPECT(is_refused([&] { run(*model, {chain(cache, 0, {1}), chain(cache, 0, {1})}); }));
  for (const std::vector<int>& path : {std::vector{1, 1}, {-1}, {1 << 30}})
    EXPECT(is_refused([&] { ThreadPool::run(1, [&](ThreadPool& pool) { cache.keep(pool, 0, path); }); }));
  for (size_t index = 0; index < model->sublayers.size(); ++index) {
    Description wrong = *model;
    wrong.sublayers[index].in = model->head;
    EXPECT(is_refused([&] { Model{wrong}; }));
  }
}

TEST(a_block_offers_probabilities_and_survives_anything) {
  const auto model = random_model(kernels, Format::int8);
  Workspace workspace;
  ThreadPool::run(2, [&](ThreadPool& pool) {
    Block block(model, random_numbers(3 * kWidth)), spoiled(model, Numbers(3 * kWidth, NAN));
    EXPECT(is_refused([&] { block.offer(pool, workspace, {0}, {1}, 4, {}); }));
    block.start(pool, workspace, {1});
    EXPECT(is_refused([&] { block.offer(pool, workspace, {1}, {1}, 4, {}); }));
    EXPECT(is_refused([&] { block.offer(pool, workspace, {0}, {kVocabulary}, 4, {}); }));
    const Offer offer = block.offer(pool, workspace, {0}, {1}, 100, {})[0];
    float sum = 0;
    for (auto [token, chance] : offer) sum += chance;
    EXPECT(offer.size() == kVocabulary && std::abs(sum - 1) < 1e-5 && offer[0].second > offer[1].second);
    std::vector<double> uniforms(kVocabulary, 0.5);
    uniforms[11] = 1e-30;
    EXPECT(block.offer(pool, workspace, {0, 0}, {2, 3}, 1, {uniforms, 1})[1][0].first == 11);
    EXPECT(is_refused([&] { block.offer(pool, workspace, {0}, {1}, 4, {}); }));
    Block bare(model, {});
    EXPECT(is_refused([&] { bare.start(pool, workspace, {1}); }));
    EXPECT(is_refused([&] { bare.start_from(random_numbers(kWidth - 1)); }));
    for (Block* each : {&bare, &block}) {
      each->start_from(random_numbers(kWidth));
      each->start(pool, workspace, {1});
      for (int level = 0; level < 4; ++level)
        EXPECT(each->offer(pool, workspace, {0, 0}, {2, 3}, 4, {})[1].size() == 4);
    }
    EXPECT(likely_tokens(*model, Numbers(kVocabulary, NAN).data(), 4).empty());
    spoiled.start(pool, workspace, {1, 2});
    EXPECT(!(spoiled.offer(pool, workspace, {0}, {2}, 4, {})[0][0].second > 0));
  });
}

}  // namespace
}  // namespace tidar
