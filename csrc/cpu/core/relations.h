// Which references are an anchor's positives.
//
// Rows are put in slots, grouped by class, so that an anchor's positives are one range of slots
// and most tiles hold only negatives. The references take the first slots. The anchors follow,
// unless they are the references. Within a class, rows keep their order.
#pragma once

#include <bit>
#include <numeric>

#include "batch.h"
#include "buffer.h"
#include "simd.h"

namespace fastmine {

// Separate anchors start at a multiple of this, and so of every panel's width.
constexpr int64_t kSlotAlignment = 64;

// Number s of a sample of `size` among `count` slots. The uneven steps keep the sample out of step
// with rows that take turns.
constexpr int64_t sampled(int64_t s, int64_t size, int64_t count) {
  const int64_t stretch = count / size;
  return s * stretch + (s * s / 3 + s) % stretch;
}

struct Relations {
  struct Anchor {
    int32_t begin, end;  // the slots of its class among the references
    int32_t own;         // its own slot among them, or −1
  };

  explicit Relations(const Batch& batch)
      : alone(!batch.refs),
        numbered(batch.labels && batch.refs && !batch.ref_labels),
        anchor_count(batch.row_count),
        ref_count(batch.ref_count),
        first_anchor(alone ? 0 : round_up(ref_count, kSlotAlignment)),
        slot_count(first_anchor + anchor_count),
        row_of(round_up(slot_count, kSlotAlignment), 0),
        slot_of(ref_count),
        anchors(anchor_count),
        words_(batch.label_words),
        labels_(batch.labels),
        ref_labels_(alone ? batch.labels : batch.ref_labels) {
    if (numbered) {
      group_by_number();
    } else if (labels_ && !words_) {
      group_by_class();
    } else {
      std::iota(row_of + 0, row_of + ref_count, 0);
      std::iota(row_of + first_anchor, row_of + slot_count, 0);
      std::fill_n(anchors.data(), anchor_count, Anchor{0, 0, -1});
    }
    for (int64_t slot = 0; slot < ref_count; ++slot) slot_of[row_of[slot]] = slot;
    find_own_slots(batch.self_indices);
    if (multi_hot()) transpose_ref_words();
  }

  bool labelled() const { return labels_; }
  bool multi_hot() const { return words_ > 0; }
  bool holds_row(int64_t slot) const { return slot < ref_count || slot >= first_anchor; }
  // For two references' slots, with class numbers or with no labels.
  bool same_class(int64_t slot, int64_t other) const {
    return !ref_labels_ || ref_labels_[row_of[slot]] == ref_labels_[row_of[other]];
  }
  // Anchors are numbered from 0 in slot order; this is the caller's row for one.
  int32_t anchor_row(int64_t anchor) const { return row_of[first_anchor + anchor]; }

  int64_t class_label(int64_t slot) const {
    return (slot >= first_anchor ? labels_ : ref_labels_)[row_of[slot]];
  }

  // Writes an anchor's positives' slots, in the caller's order, and returns how many there are.
  int64_t positives(int64_t anchor, int32_t* slots) const {
    if (multi_hot()) return sharing_a_label(anchor, slots);
    const auto [begin, end, own] = anchors[anchor];
    const bool inside = begin <= own && own < end;
    const int32_t gap = inside ? own : end;
    std::iota(slots, slots + (gap - begin), begin);
    if (inside) std::iota(slots + (gap - begin), slots + (end - begin - 1), gap + 1);
    return end - begin - inside;
  }

  int64_t negative_count(int64_t anchor, int64_t positives) const {
    return ref_count - positives - (anchors[anchor].own >= 0);
  }

  // Calls body(slot) for an anchor's positives and its own row, among the slots [first, last).
  template <class Body>
  void each_non_negative(int64_t anchor, int64_t first, int64_t last, Body body) const {
    const auto [begin, end, own] = anchors[anchor];
    if (first <= own && own < last) body(own);
    for (int64_t slot = std::max<int64_t>(begin, first); slot < std::min<int64_t>(end, last);
         ++slot)
      body(slot);
    if (multi_hot()) each_sharing_a_label(anchor, first, last, body);
  }

  // Writes the slots of the anchors that have a reference for a positive, and returns their count.
  int64_t anchors_sharing_a_label(int64_t slot, int32_t* slots) const {
    int64_t count = 0;
    for (int64_t anchor = 0; anchor < anchor_count; ++anchor) {
      int64_t shared = 0;
      for (int64_t w = 0; w < words_; ++w)
        shared |= labels_[anchor * words_ + w] & ref_labels_[slot * words_ + w];
      slots[count] = first_anchor + anchor;
      count += shared && anchors[anchor].own != slot;
    }
    return count;
  }

  const bool alone;
  const bool numbered;  // whether an anchor's label is the number of its one positive
  const int64_t anchor_count, ref_count, first_anchor, slot_count;
  Buffer<int32_t> row_of;   // the caller's row for each slot
  Buffer<int32_t> slot_of;  // the slot of each of the caller's references
  Buffer<Anchor> anchors;

 private:
  // Numbers the anchors' classes as they first appear. Other references share one last class.
  int32_t number_classes(int32_t* of_anchor, int32_t* of_ref) const {
    const int table_bits = std::bit_width(uint64_t(anchor_count)) + 1;
    const uint64_t last = (uint64_t{1} << table_bits) - 1;
    Buffer<int32_t> first_row(last + 1, -1);
    auto entry = [&](int64_t label) -> int32_t& {
      const uint64_t mixed = uint64_t(label) ^ uint64_t(label) >> 32;
      uint64_t at = mixed * 0x9e3779b97f4a7c15 >> (64 - table_bits);
      while (first_row[at] >= 0 && labels_[first_row[at]] != label) at = (at + 1) & last;
      return first_row[at];
    };
    int32_t classes = 0;
    for (int64_t row = 0; row < anchor_count; ++row) {
      int32_t& first = entry(labels_[row]);
      if (first < 0) first = row;
      of_anchor[row] = first == row ? classes++ : of_anchor[first];
    }
    for (int64_t row = 0; !alone && row < ref_count; ++row) {
      const int32_t first = entry(ref_labels_[row]);
      of_ref[row] = first < 0 ? classes : of_anchor[first];
    }
    return classes + 1;
  }

  // A counting sort. Returns where each class starts, and where the last one ends.
  static Buffer<int32_t> sort(const int32_t* class_of, int64_t count, int32_t classes,
                              int32_t* rows) {
    Buffer<int32_t> starts(classes + 1, 0);
    for (int64_t row = 0; row < count; ++row) ++starts[class_of[row]];
    std::partial_sum(starts + 0, starts + classes + 1, starts + 0);
    for (int64_t row = count; row-- > 0;) rows[--starts[class_of[row]]] = row;
    return starts;
  }

  void group_by_class() {
    Buffer<int32_t> class_of(slot_count);
    const int32_t* of_anchor = class_of + first_anchor;
    const int32_t classes = number_classes(class_of + first_anchor, class_of);
    const Buffer<int32_t> starts = sort(class_of, ref_count, classes, row_of);
    if (!alone) sort(of_anchor, anchor_count, classes, row_of + first_anchor);
    for (int64_t anchor = 0; anchor < anchor_count; ++anchor) {
      const int32_t number = of_anchor[anchor_row(anchor)];
      anchors[anchor] = {starts[number], starts[number + 1], -1};
    }
  }

  void group_by_number() {
    Buffer<int32_t> number(anchor_count);
    std::copy_n(labels_, anchor_count, number.data());
    std::iota(row_of + 0, row_of + ref_count, 0);
    sort(number, anchor_count, ref_count, row_of + first_anchor);
    for (int64_t anchor = 0; anchor < anchor_count; ++anchor)
      anchors[anchor] = {number[anchor_row(anchor)], number[anchor_row(anchor)] + 1, -1};
  }

  int64_t padded_refs() const { return round_up(ref_count, 64); }

  void transpose_ref_words() {
    ref_words_ = Buffer<int64_t>(words_ * padded_refs(), 0);
    for (int64_t slot = 0; slot < ref_count; ++slot) {
      for (int64_t w = 0; w < words_; ++w)
        ref_words_[w * padded_refs() + slot] = ref_labels_[slot * words_ + w];
    }
  }

  // Calls body(slot) in order, for the slots in [begin, end) that share a label with an anchor.
  template <class Body>
  void each_sharing_a_label(int64_t anchor, int64_t begin, int64_t end, Body body) const {
    const int64_t* own_words = labels_ + anchor * words_;
    for (int64_t first = begin / 64 * 64; first < end; first += 64) {
      uint64_t found = 0;
      for (int64_t w = 0; w < words_; ++w) {
        const int64_t *line = ref_words_ + w * padded_refs() + first, own_word = own_words[w];
        if (!own_word) continue;
        FASTMINE_UNROLL for (int i = 0; i < 64; i += kLanes<int64_t>) {
          found |= uint64_t{bits((load(line + i) & own_word) != 0)} << i;
        }
      }
      if (first < begin) found &= ~uint64_t{0} << (begin - first);
      if (end < first + 64) found &= ~(~uint64_t{0} << (end - first));
      each_bit(found, [&](int bit) { body(first + bit); });
    }
  }

  int64_t sharing_a_label(int64_t anchor, int32_t* slots) const {
    const int64_t own = anchors[anchor].own;
    int64_t count = 0;
    each_sharing_a_label(anchor, 0, ref_count, [&](int64_t slot) {
      if (slot != own) slots[count++] = slot;
    });
    return count;
  }

  void find_own_slots(const int64_t* self_indices) {
    for (int64_t anchor = 0; alone && anchor < anchor_count; ++anchor) anchors[anchor].own = anchor;
    if (!self_indices) return;
    for (int64_t anchor = 0; anchor < anchor_count; ++anchor) {
      const int64_t row = self_indices[anchor_row(anchor)];
      if (row >= 0) anchors[anchor].own = slot_of[row];
    }
  }

  const int64_t words_;
  const int64_t *labels_, *ref_labels_;
  Buffer<int64_t> ref_words_;  // a padded line for each word of the references' bit sets
};

}  // namespace fastmine
