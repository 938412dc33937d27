#include "block.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "checks.h"

namespace tidar {
namespace {

// Guesses are chosen from about this many of each mask's likeliest tokens.
constexpr int kShortlist = 96;
// A line knows the token before it, so it needs fewer.
constexpr int kLineShortlist = 24;

// Sorting needs an order, which NaN would break.
float comparable(float value) { return std::isnan(value) ? -INFINITY : value; }

// Adds about the `count` likeliest of the first `vocabulary` tokens to `ids`. The threshold comes from the best of each
// group of tokens, which is quicker than ranking them all.
void add_likely(const Model& model, const float* logits, int vocabulary, int count, std::vector<int>& ids) {
  const int groups = std::min(vocabulary, 8 * kShortlist), kept = std::min(groups, count);
  const size_t most = ids.size() + 2 * kShortlist;
  std::vector<float> maxima(groups);
  std::vector<int> order(groups);
  model.kernels->maxima(logits, vocabulary, groups, maxima.data());
  std::transform(maxima.begin(), maxima.end(), maxima.begin(), comparable);
  std::iota(order.begin(), order.end(), 0);
  std::nth_element(order.begin(), order.begin() + kept - 1, order.end(),
                   [&](int a, int b) { return maxima[a] > maxima[b]; });
  for (int rank = 0; rank < kept; ++rank)
    for (int id = order[rank]; id < vocabulary; id += groups)
      if (logits[id] >= maxima[order[kept - 1]] && ids.size() < most) ids.push_back(id);
}

// Turns the logits of an offer into probabilities, and keeps the `count` likeliest. `among_kept` leaves out the others
// first.
void keep_likeliest(Offer& offer, int count, bool among_kept) {
  if (offer.empty()) return;
  const auto end = offer.begin() + std::min<size_t>(count, offer.size());
  std::partial_sort(offer.begin(), end, offer.end(), [](auto a, auto b) { return a.second > b.second; });
  const float top = offer[0].second;
  float sum = 0;
  for (auto& [id, value] : std::span(offer.begin(), among_kept ? end : offer.end()))
    sum += value = value < top - 12 ? 0 : std::exp(value - top);
  offer.erase(end, offer.end());
  for (auto& [id, value] : offer) value /= sum;
}

}  // namespace

Offer likely_tokens(const Model& model, const float* logits, int count) {
  std::vector<int> ids;
  add_likely(model, logits, model.vocabulary(), count, ids);
  Offer offer;
  for (int id : ids) offer.emplace_back(id, logits[id]);
  keep_likeliest(offer, count, true);
  return offer;
}

Block::Block(std::shared_ptr<const Model> model, std::span<const float> states)
    : model_(std::move(model)), states_(states.begin(), states.end()) {
  require(bool(model_->guessing.rough_head), "The model has nothing to guess with.");
  require(states.empty() || states.size() == size_t(model_->block_size()) * model_->width(),
          "A block has a state for each mask.");
}

void Block::start_from(std::span<const float> state) {
  require(model_->guessing.mix && state.size() == size_t(model_->width()), "There is no head for this state.");
  start_.assign(state.begin(), state.end());
}

void Block::start(ThreadPool& pool, Workspace& workspace, const std::vector<int>& known) {
  require(!known.empty() && (known.size() < size_t(masks()) || !start_.empty()), "The block has no mask left.");
  if (!start_.empty()) {
    lines_ = start_, mask_ = known.size() - 1, is_first_level_ = true;
    return;
  }
  if (!head_) shorten_vocabulary(pool, workspace, 0, known.size());
  lines_.assign(states_.begin(), states_.begin() + model_->width()), mask_ = 0;
  for (size_t index = 0; index + 1 < known.size(); ++index) extend(pool, workspace, {0}, {known[index]});
}

std::vector<Offer> Block::offer(ThreadPool& pool, Workspace& workspace, const std::vector<int>& parents,
                                const std::vector<int>& tokens, int width, const Noise& noise) {
  const size_t numbers = noise.uniforms.size();
  require(width > 0 && (!numbers || numbers == size_t(model_->vocabulary())), "An offer has the wrong sizes.");
  extend(pool, workspace, parents, tokens);
  // The masks have not seen the root, and so may not think of what follows it. Past them, only the lines know.
  if (std::exchange(is_first_level_, false) || mask_ >= masks())
    shorten_vocabulary(pool, workspace, tokens.size(), mask_);
  float* logits = workspace.wide.reserve(tokens.size() * ids_.size());
  const auto state_of = [&](int line, float*) { return lines_.data() + size_t(line) * model_->width(); };
  workspace.projector.project(pool, head_, tokens.size(), 0, state_of, logits);
  std::vector<float> bias(ids_.size());
  for (size_t i = 0; numbers && i < ids_.size(); ++i)
    bias[i] = -noise.weight * std::log(-std::log1p(-float(noise.uniforms[ids_[i]])));
  std::vector<Offer> offers;
  for (size_t line = 0; line < tokens.size(); ++line)
    offers.push_back(likeliest(logits + line * ids_.size(), width, bias));
  return offers;
}

// Finds the likely tokens of the first `lines`, and of the masks from `first_mask` on.
void Block::shorten_vocabulary(ThreadPool& pool, Workspace& workspace, int lines, int first_mask) {
  const Model& model = *model_;
  const int count = lines + std::max(0, masks() - first_mask), vocabulary = model.guessing.rough_head.outputs();
  float* logits = workspace.wide.reserve(size_t(count) * vocabulary);
  const auto state_of = [&](int index, float*) {
    return index < lines ? lines_.data() + size_t(index) * model.width()
                         : states_.data() + size_t(first_mask + index - lines) * model.width();
  };
  workspace.projector.project(pool, model.guessing.rough_head, count, 0, state_of, logits);
  ids_.clear();
  for (int index = 0; index < count; ++index)
    add_likely(model, logits + size_t(index) * vocabulary, vocabulary, index < lines ? kLineShortlist : kShortlist,
               ids_);
  if (ids_.empty()) ids_.push_back(0);  // The states are not finite.
  std::sort(ids_.begin(), ids_.end());
  ids_.erase(std::unique(ids_.begin(), ids_.end()), ids_.end());
  head_ = Projection({{model.guessing.head_rows.rows_at(ids_), {}}});
}

void Block::extend(ThreadPool& pool, Workspace& workspace, const std::vector<int>& parents,
                   const std::vector<int>& tokens) {
  const Model& model = *model_;
  const Kernels& kernels = *model.kernels;
  const size_t width = model.width();
  const int count = checked_size(tokens.size());
  require(count > 0 && parents.size() == tokens.size(), "Each token needs a parent.");
  require(mask_ + 1 < masks() || !start_.empty(), "The block has no mask left.");
  for (int line = 0; line < count; ++line) {
    require(parents[line] >= 0 && size_t(parents[line]) < lines_.size() / width, "There is no such line of guesses.");
    require(tokens[line] >= 0 && tokens[line] < model.vocabulary(), "An id is outside the vocabulary.");
  }
  const std::vector<float> no_mask(++mask_ < masks() ? 0 : width);
  const float* state = no_mask.empty() ? states_.data() + mask_ * width : no_mask.data();
  std::vector<float> lines(count * width);
  if (model.guessing.mix) {
    const size_t inner = model.guessing.mix.outputs();
    float* mixed = workspace.wide.reserve(count * inner);
    const auto inputs_of = [&](int line, float* room) {
      model.embeddings.read_row(tokens[line], room + 2 * width);
      kernels.scale(room + 2 * width, width, model.token_scale, 0);
      const float* parts[] = {state, lines_.data() + parents[line] * width, room + 2 * width};
      for (int part = 0; part < 3; ++part)
        kernels.normalize(parts[part], width, {{}, {}, 1, 1e-6f}, room + part * width);
      return room;
    };
    const auto activated = [&](int line, float* room) {
      kernels.activate(mixed + line * inner, nullptr, inner, {Activation::silu}, room);
      return room;
    };
    workspace.projector.project(pool, model.guessing.mix, count, 0, inputs_of, mixed);
    workspace.projector.project(pool, model.guessing.out, count, 0, activated, lines.data());
  }
  for (int line = 0; line < count; ++line) kernels.add(state, width, 1, lines.data() + line * width);
  lines_ = std::move(lines);
}

Offer Block::likeliest(float* logits, int width, const std::vector<float>& bias) const {
  model_->kernels->scale(logits, ids_.size(), model_->logit_scale, model_->logit_cap);
  Offer offer;
  offer.reserve(ids_.size());
  for (size_t i = 0; i < ids_.size(); ++i) offer.emplace_back(ids_[i], comparable(logits[i] + bias[i]));
  keep_likeliest(offer, width, false);
  return offer;
}

}  // namespace tidar
