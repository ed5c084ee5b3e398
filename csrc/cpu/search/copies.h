// References that no search can return, because enough earlier rows are exact copies of them.
//
// Copies tie, so no filter can part them, and hundreds of zero rows would fill every shortlist.
#pragma once

#include <cstring>

#include "quantized.h"

namespace fastmine {

// A bit for each slot, which is clear for a reference that is not among anyone's k nearest
// negatives. Some such references may be missed.
template <class T>
Buffer<uint64_t> without_spare_copies(const Points<T>& points, const Quantized& quantized,
                                      int64_t k) {
  // An anchor's class rules out at most one row of a pair from two classes.
  struct Copies {
    int32_t slot = -1, pairs = 0;
    int32_t unpaired = 0, unpaired_slot = -1;  // these are all of one class
  };
  const int table_bits = std::min<int>(std::bit_width(uint64_t(points.ref_count)), 14);
  Buffer<Copies> table(int64_t{1} << table_bits, {});
  Buffer<uint64_t> kept(ceil_div(points.ref_count, 64), ~uint64_t{0});
  for (int64_t row = 0; row < points.ref_count; ++row) {
    const int32_t slot = points.slot_of[row], half = quantized.half_squares[slot];
    Copies& copies = table[uint32_t(half) * 0x9e3779b9u >> (32 - table_bits)];
    if (copies.slot < 0 || quantized.half_squares[copies.slot] != half ||
        std::memcmp(points[slot].x, points[copies.slot].x, points.width * sizeof(T))) {
      if (!copies.pairs && copies.unpaired < 2) copies = {slot, 0, 1, slot};
      continue;
    }
    // One more than k of them are kept, since one may be the anchor's own row.
    const bool alike = !copies.unpaired || points.same_class(slot, copies.unpaired_slot);
    if (copies.pairs > k || (alike && copies.unpaired > k)) {
      kept[slot / 64] &= ~(uint64_t{1} << slot % 64);
    } else if (alike) {
      ++copies.unpaired, copies.unpaired_slot = slot;
    } else {
      ++copies.pairs, --copies.unpaired;
    }
  }
  return kept;
}

}  // namespace fastmine
