// For each of some anchors, the references that may still be among its k nearest.
#pragma once

#include <vector>

#include "candidates.h"
#include "neighbor.h"
#include "quantized.h"

namespace fastmine {

// A sign of −1 makes the farthest reference the least.
template <class T>
Neighbor measured(const Points<T>& points, int64_t anchor, int32_t slot, double sign = 1) {
  return {sign * points.distance(points.first_anchor + anchor, slot), points.row_of[slot], slot};
}

// Past this many exact distances for one anchor, a whole row in floats is cheaper.
inline int64_t refinement_budget(int64_t refs) { return 16 + refs / 16; }
inline int64_t refinement_budget(const Relations& relations) {
  return refinement_budget(relations.ref_count);
}

constexpr int32_t kNoLimit = INT32_MAX - 1;

struct Query {
  int32_t anchor;
  int32_t limit = kNoLimit;  // a known bound on the half squares of its k nearest
};

template <class T>
class Shortlists {
 public:
  Shortlists(const Points<T>& points, const Quantized& quantized, int64_t k, Beyond<T> beyond,
             const Query* queries, int64_t count)
      : limits(count + kFilterPanel, kGivenUp),
        floors(beyond ? count + kFilterPanel : 0, INT32_MIN),
        points_(points),
        quantized_(quantized),
        beyond_(beyond),
        ceilings_(beyond ? count : 0),
        queries_(queries),
        k_(k),
        capacity_(2 * k + 24),
        best_size_(round_up(k, kInts) + 1),
        best_(count * best_size_, INT32_MAX),
        entries_(count * capacity_),
        counts_(count, {0, 0}),
        cuts_(count, INT32_MAX) {
    for (int64_t list = 0; list < count; ++list) {
      limits[list] = queries[list].limit;
      best_[list * best_size_] = INT32_MIN;
      if (!beyond) continue;
      const auto [shorter, longer] = beyond.lengths(points.anchor_row(anchor(list)));
      floors[list] = quantized.floor_for(shorter, kHalfError);
      ceilings_[list] = quantized.ceiling_for(longer, kHalfError);
    }
  }

  int32_t anchor(int64_t list) const { return queries_[list].anchor; }

  int64_t given_up(int64_t first, int64_t last) const {
    return std::count(limits + first, limits + last, kGivenUp);
  }

  // Whether a list that has met every reference holds its k nearest.
  bool is_resolved(int64_t list) const {
    return limits[list] != kGivenUp &&
           quantized_.nearer_limit(kth_best(list), kHalfError) < cuts_[list];
  }

  // A bit for each of a list's negatives among the 64 slots from `slot` on.
  FASTMINE_INLINE uint64_t negatives_among(int64_t list, int64_t slot) const {
    auto before = [&](int64_t end) {
      const int64_t n = std::clamp<int64_t>(end - slot, 0, 64);
      return n == 64 ? ~uint64_t{0} : (uint64_t{1} << n) - 1;
    };
    const auto [begin, end, own] = points_.anchors[anchor(list)];
    return before(points_.ref_count) & ~(before(end) ^ before(begin)) &
           ~(before(own + 1) ^ before(own));
  }

  // With `Floored`, `half` is at least the list's floor. The list has met about `met` references.
  template <bool Floored>
  FASTMINE_INLINE void admit(int64_t list, int32_t half, int32_t slot, int64_t met) {
    if (Floored && half <= ceilings_[list] && !measures_beyond(list, slot)) return;
    entries_[list * capacity_ + counts_[list].entries++] = {half, slot};
    // An insertion into the k smallest half squares, with no branch: each takes its left
    // neighbour's value, or the new one, or keeps its own.
    int32_t* best = best_ + list * best_size_;
    for (int64_t i = best_size_ - 1 - kInts; i >= 0; i -= kInts) {
      store(best + i + 1, vmin(vmax(load(best + i), splat(half)), load(best + i + 1)));
    }
    limits[list] = std::min(limits[list], quantized_.nearer_limit(best[k_], kHalfError));
    if (counts_[list].entries == capacity_) make_room(list, met);
  }

  // Calls found(anchor, neighbours) and returns true, if the list is resolved.
  template <class Found>
  bool finish(int64_t list, Found found) {
    if (!is_resolved(list)) return false;
    drop_excluded(list);
    found(anchor(list), refine(list).data());
    return true;
  }

  Buffer<int32_t> limits;  // by list, and padded with lists that admit nothing
  Buffer<int32_t> floors;  // with `beyond`, the half squares below which a list admits nothing

 private:
  static constexpr int32_t kGivenUp = INT32_MIN;
  static constexpr double kHalfError = 2;  // from rounding two squared lengths down

  struct Entry {
    int32_t half, slot;
  };
  struct Counts {
    int32_t entries, refinements;
  };

  int32_t kth_best(int64_t list) const { return best_[list * best_size_ + k_]; }

  void drop_excluded(int64_t list) {
    Entry* entries = entries_ + list * capacity_;
    const int32_t limit = limits[list], count = counts_[list].entries;
    int32_t kept = 0;
    for (int32_t i = 0; i < count; ++i) {
      entries[kept] = entries[i];
      kept += entries[i].half <= limit;
    }
    counts_[list].entries = kept;
  }

  // Counts exact distances against the list's budget, and gives the list up if they exceed it.
  bool may_refine(int64_t list, int32_t count) {
    if ((counts_[list].refinements += count) <= refinement_budget(points_)) return true;
    limits[list] = kGivenUp, counts_[list].entries = 0;
    return false;
  }

  __attribute__((noinline)) bool measures_beyond(int64_t list, int32_t slot) {
    return may_refine(list, 1) && beyond_.admits(points_.anchor_row(anchor(list)),
                                                 measured(points_, anchor(list), slot).distance);
  }

  // At least k neighbours in order, of which the last may be missing.
  Buffer<Neighbor> refine(int64_t list) const {
    const int64_t count = counts_[list].entries;
    Buffer<Neighbor> neighbors(std::max(count, k_), kNoNeighbor);
    for (int64_t i = 0; i < count; ++i) {
      neighbors[i] = measured(points_, anchor(list), entries_[list * capacity_ + i].slot);
    }
    if (count > k_ + 4) {
      std::partial_sort(neighbors + 0, neighbors + k_, neighbors + count);
    } else {
      std::sort(neighbors + 0, neighbors + count);
    }
    return neighbors;
  }

  // Sparse rows meet crowds of ties, at a right angle, before their true neighbours. Passing over
  // those ties is right if k nearer references turn up later.
  void cut_off_ties(int64_t list) {
    cuts_[list] = std::min(cuts_[list], quantized_.farther_limit(kth_best(list), kHalfError));
    limits[list] = std::min(limits[list], cuts_[list] - 1);
    drop_excluded(list);
  }

  __attribute__((noinline)) void make_room(int64_t list, int64_t met) {
    drop_excluded(list);
    Counts& counts = counts_[list];
    if (counts.entries <= (k_ + capacity_) / 2) return;
    const int32_t spare = counts.entries - k_;
    if (queries_[list].limit == kNoLimit && counts.refinements + spare > refinement_budget(met))
      return cut_off_ties(list);
    if (!may_refine(list, spare)) return;
    const Buffer<Neighbor> neighbors = refine(list);
    for (int64_t i = 0; i < k_; ++i)
      entries_[list * capacity_ + i] = {INT32_MIN, neighbors[i].slot};
    counts.entries = k_;
  }

  const Points<T>& points_;
  const Quantized& quantized_;
  const Beyond<T> beyond_;
  Buffer<int32_t> ceilings_;  // from a list's floor up to here, only the exact distance can tell
  const Query* queries_;
  const int64_t k_, capacity_, best_size_;
  Buffer<int32_t> best_;  // for each list, a floor and then its smallest half squares in order
  Buffer<Entry> entries_;
  Buffer<Counts> counts_;
  Buffer<int32_t> cuts_;  // from here up, a list has passed over references; see `cut_off_ties`
};

}  // namespace fastmine
