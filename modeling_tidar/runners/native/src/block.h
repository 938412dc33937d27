// Reads guesses from the final hidden states of a block of masks.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "step.h"

namespace tidar {

// The uniform random numbers that will pick a token, if they are known, and the weight of their Gumbel noise.
struct Noise {
  std::span<const double> uniforms;
  float weight = 0;
};

// Tokens with their probabilities, likeliest first.
using Offer = std::vector<std::pair<int, float>>;

// Returns the `count` likeliest tokens of a line of logits, with their shares among them.
Offer likely_tokens(const Model& model, const float* logits, int count);

// Takes the previous-token head through a block, for each line of guesses in a growing tree.
class Block {
 public:
  // `states` may be empty, for a head that has a reach.
  Block(std::shared_ptr<const Model> model, std::span<const float> states);

  // Gives a head that has a reach the state of the token before the root. Its lines may then go past the last mask.
  void start_from(std::span<const float> state);

  // Starts again, with one line that holds the tokens which the block's first masks turned out to be.
  void start(ThreadPool& pool, Workspace& workspace, const std::vector<int>& known);

  // Makes a line for each of `tokens`, which follows the line at its index in `parents`. Returns for each the `width`
  // likeliest tokens of the next mask, with their probabilities.
  std::vector<Offer> offer(ThreadPool& pool, Workspace& workspace, const std::vector<int>& parents,
                           const std::vector<int>& tokens, int width, const Noise& noise);

 private:
  int masks() const { return states_.size() / model_->width(); }
  void shorten_vocabulary(ThreadPool& pool, Workspace& workspace, int lines, int first_mask);
  void extend(ThreadPool& pool, Workspace& workspace, const std::vector<int>& parents, const std::vector<int>& tokens);
  Offer likeliest(float* logits, int width, const std::vector<float>& bias) const;

  std::shared_ptr<const Model> model_;
  std::vector<float> states_, start_;
  // The corrected state of each line, at `mask_`.
  std::vector<float> lines_;
  int mask_ = 0;
  bool is_first_level_ = false;
  // The tokens that guesses are chosen from, and their rows of the output layer.
  std::vector<int> ids_;
  Projection head_;
};

}  // namespace tidar
