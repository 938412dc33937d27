#include "slots.h"

#include <algorithm>
#include <set>

#include "checks.h"

namespace tidar {
namespace {

void check(const Model& model, const Part& part) {
  require(part.cache && part.cache->fits(model), "A row belongs to another model.");
  require(part.start >= 0 && part.start <= part.cache->capacity(), "A row starts outside its cache.");
  const int count = checked_size(part.tokens.size());
  require(count > 0 && part.parents.size() == part.tokens.size(), "A row needs tokens, and a parent for each.");
  require(part.root >= 0 && part.root <= count, "A root is not among its row's tokens.");
  for (int index = 0; index < count; ++index) {
    require(part.tokens[index] >= 0 && part.tokens[index] < model.vocabulary(), "An id is outside the vocabulary.");
    require(part.parents[index] >= -1 && part.parents[index] < index, "A parent must come before its child.");
  }
  for (int anchor : part.anchors) require(anchor >= -1 && anchor < count, "An anchor is not among its row's tokens.");
  if (model.mixer_shapes.empty()) return;
  const int settling = part.settled - part.start;  // These tokens change the state in place, so nothing may branch off.
  require(part.cache->state.can_step(part.start, part.settled) && settling <= count, "A state cannot go back so far.");
  for (int index = 0; index < count; ++index)
    require(part.parents[index] >= std::min(index, settling) - 1, "Settled tokens must form one chain.");
  for (int anchor : part.anchors) require(anchor >= settling - 1, "Settled tokens must form one chain.");
}

}  // namespace

Slots::Slots(const Model& model, const std::vector<Part>& parts) : by_part_(parts.size()) {
  std::set<const Cache*> caches;
  int tokens = 0;
  for (const Part& part : parts) {
    check(model, part);
    require(caches.insert(part.cache).second, "A row is in the step twice.");
    masks_ = checked_size(masks_ + part.anchors.size() * model.block_size());
    tokens = checked_size(tokens + part.tokens.size());
  }
  slots_.resize(masks_ + tokens);
  int first_mask = 0, first_token = masks_;
  for (int number = 0; number < int(parts.size()); ++number) {
    add_tokens(parts[number], number, first_token);
    add_spans(model, parts[number], first_token);
    add_masks(model, parts[number], number, first_mask);
    first_token += parts[number].tokens.size(), first_mask += parts[number].anchors.size() * model.block_size();
  }
}

// Returns a slot that stands for the last entry before a part.
Slot Slots::cache_end(const Part& part, int number) {
  return {number, -1, part.start - 1, part.start - 1, part.start, 0, 0, -1};
}

void Slots::add_tokens(const Part& part, int number, int first_slot) {
  const Slot cached = cache_end(part, number);
  for (int index = 0; index < int(part.tokens.size()); ++index) {
    const Slot& parent = part.parents[index] < 0 ? cached : slots_[first_slot + part.parents[index]];
    Slot& slot = slots_[first_slot + index] = {number, index, parent.position + 1, parent.position + 1, 0,
                                               0,      0,     part.parents[index]};
    see_from(slot, parent, part.start + index, 1);
    by_part_[number].push_back(first_slot + index);
    if (index >= part.root) wanted_.push_back(first_slot + index);
  }
}

void Slots::add_spans(const Model& model, const Part& part, int first_slot) {
  const size_t width = model.width();
  for (const Span& span : part.spans) {
    const size_t count = span.embeds.size() / width;
    require(span.start >= 0 && span.start + count <= part.tokens.size(), "A span is not among its row's tokens.");
    for (size_t line = 0; line < count; ++line) {
      Slot& slot = slots_[first_slot + span.start + line];
      slot.embedding = span.embeds.data() + line * width;
      if (!span.sees_itself) continue;
      require(!slot.extra_count, "A span that sees itself must lie on the chain that its row starts with.");
      slot.ahead = int(count - line - 1);
    }
  }
}

void Slots::add_masks(const Model& model, const Part& part, int number, int first_slot) {
  std::vector<int>& of_part = by_part_[number];
  for (int token : part.anchors) {
    const Slot anchor = token < 0 ? cache_end(part, number) : slots_[of_part[token]];
    Slot mask{number, int(of_part.size()), 0, anchor.position, 0, 0, 0, token};
    see_from(mask, anchor, part.start + mask.index, model.block_size());
    for (int offset = 1; offset <= model.block_size(); ++offset, mask.parent = mask.index++) {
      mask.position = std::min(anchor.position + offset, model.mask_limit - 1);
      of_part.push_back(first_slot);
      slots_[first_slot++] = mask;
    }
  }
}

// Lets a slot see what `ancestor` sees, and then a run of fresh entries.
void Slots::see_from(Slot& slot, const Slot& ancestor, int first_entry, int entries) {
  slot.shared = ancestor.shared, slot.first_extra = checked_size(extras_.size());
  if (!ancestor.extra_count && first_entry == ancestor.shared) {
    slot.shared += entries;
    return;
  }
  for (int i = 0; i < ancestor.extra_count; ++i) extras_.push_back(int(extras_[ancestor.first_extra + i]));
  for (int i = 0; i < entries; ++i) extras_.push_back(first_entry + i);
  slot.extra_count = ancestor.extra_count + entries;
}

Sight Slots::sight(int slot, const Attention& attention) const {
  const Slot& seer = slots_[slot];
  const int window = attention.window;
  const int first = window ? std::max(0, seer.viewpoint - window + 1) : 0;
  if (attention.sees_ahead && !seer.extra_count && slot >= masks_) {
    const int ahead = int(by_part_[seer.part].size()) - seer.index - 1;
    return {first, seer.shared + (window ? std::min(ahead, window - 1) : ahead), 0, nullptr};
  }
  const int ahead = attention.sees_spans ? seer.ahead : 0;
  return {first, seer.shared + ahead, seer.extra_count, extras_.data() + seer.first_extra};
}

Angles Slots::angles(int slot, const Part& part, const std::vector<Angles>& tables, int table) const {
  const Slot& rotated = slots_[slot];
  const bool has_own =
      slot >= masks_ && table < int(part.angles.size()) && rotated.index < part.angles[table].positions;
  const Angles& from = has_own ? part.angles[table] : tables[table];
  const int64_t line = has_own ? rotated.index : int64_t(rotated.position) + part.shift;
  require(line >= 0 && line < from.positions && from.pairs == tables[table].pairs, "The rotary positions do not fit.");
  return {from.cosines + line * from.pairs, from.sines + line * from.pairs, 1, from.pairs};
}

}  // namespace tidar
