// From the trees of a plan to the slots of a step: where each stands, and whom it sees.
#pragma once

#include <span>
#include <vector>

#include "cache.h"

namespace tidar {

// The cosines and sines of rotary positions: `pairs` of each for every position.
struct Angles {
  const float *cosines, *sines;
  int positions, pairs;
};

// Lines that take the place of the embeddings of a part's tokens, from the one at index `start` on.
struct Span {
  int start = 0;
  std::span<const float> embeds;
  bool sees_itself = false;  // Whether its tokens also see the later ones among them, whatever the window.
};

// One row's part in a step.
struct Part {
  Cache* cache = nullptr;
  int start = 0;  // The entries before its first token.
  // An anchor of -1 is the cache. Its block has the first token's embedding in the place of its first mask's.
  std::vector<int> tokens, parents, anchors;
  int root = 0;  // The tokens from this one on get logits.
  std::vector<Span> spans = {};
  int settled = 0;  // How many of the row's tokens will never be taken back. See `MixerState`.
  // Its first tokens may have angles of their own: for each table of the step, one with a line for each of them.
  std::vector<Angles> angles = {};
  int shift = 0;  // Its other slots are rotated as if they stood this much later.
};

struct Slot {
  int part;
  int index;  // Among its part's tokens and then masks. Its fresh entry is at `start + index`.
  int position;
  int viewpoint;  // Its position, or for a mask that of its anchor.
  int shared, first_extra, extra_count;
  int parent;  // The index of what a mixer reads before it: its parent, its anchor or a mask. -1 is the cache.
  const float* embedding = nullptr;  // Its line in a span.
  int ahead = 0;                     // How many later tokens of that span it may see.
};

// The masks of all parts come first, so that the low-rank updates apply to the first slots of a product.
class Slots {
 public:
  // Throws if a part does not fit the model, or is no tree.
  Slots(const Model& model, const std::vector<Part>& parts);

  const Slot& operator[](int slot) const { return slots_[slot]; }
  int size() const { return int(slots_.size()); }
  int masks() const { return masks_; }
  // The slots of each part, by their `index`.
  const std::vector<int>& of_part(int part) const { return by_part_[part]; }
  // The tokens that get logits.
  const std::vector<int>& wanted() const { return wanted_; }
  Sight sight(int slot, const Attention& attention) const;
  // Returns the line of angles that a slot of `part` is rotated by. Throws if it lies outside its table.
  Angles angles(int slot, const Part& part, const std::vector<Angles>& tables, int table) const;

 private:
  void add_tokens(const Part& part, int number, int first_slot);
  void add_spans(const Model& model, const Part& part, int first_slot);
  void add_masks(const Model& model, const Part& part, int number, int first_slot);
  static Slot cache_end(const Part& part, int number);
  void see_from(Slot& slot, const Slot& ancestor, int first_entry, int entries);

  std::vector<Slot> slots_;
  std::vector<std::vector<int>> by_part_;
  std::vector<int> extras_, wanted_;
  int masks_ = 0;
};

}  // namespace tidar
