// The running sums of some anchors' triplets or pairs.
#pragma once

#include "api.h"
#include "cpu/core/simd.h"

namespace fastmine {

struct Totals {
  double cost = 0, margin_slope = 0, mined = 0, active = 0, left_out = 0;
  double distances[2] = {}, counts[2] = {};  // of positives, and of negatives

  void operator+=(const Totals& other) {
    cost += other.cost, margin_slope += other.margin_slope;
    mined += other.mined, active += other.active, left_out += other.left_out;
    for (int side : {0, 1})
      distances[side] += other.distances[side], counts[side] += other.counts[side];
  }

  // Counts triplets whose distances to positives, and to negatives, have these sums.
  void add_triplets(double count, double to_positives, double to_negatives) {
    mined += count, counts[0] += count, counts[1] += count;
    distances[0] += to_positives, distances[1] += to_negatives;
  }

  FASTMINE_INLINE void add_pairs(bool positive, double count, double costly, double their_cost,
                                 double their_distances) {
    cost += their_cost, mined += count, active += costly;
    counts[!positive] += count, distances[!positive] += their_distances;
  }

  // Counts one triplet, and returns its slope. Its cost uses `nearer`, which is d(a, n) or, after a
  // swap, d(p, n).
  FASTMINE_INLINE double add_triplet(const TripletRule& rule, double to_positive,
                                     double to_negative, double nearer) {
    const Cost<double> own = triplet_cost(rule.margin - (nearer - to_positive), rule.soft);
    add_triplets(1, to_positive, to_negative);
    cost += own.value, margin_slope += own.slope, active += own.active;
    return own.slope;
  }
};

// A run of terms that is summed in T with no harm.
template <class T>
constexpr int64_t kShortRun = 32 * kLanes<T>;

// A running sum of vectors, kept in doubles.
template <class T>
class WideSum {
 public:
  FASTMINE_INLINE void operator+=(Vec<T> terms) {
    T lanes[kLanes<T>];
    store(lanes, terms);
    FASTMINE_UNROLL for (int i = 0; i < kParts; ++i) parts_[i] +=
        load_as<double>(lanes + i * kLanes<double>);
  }

  double total() const {
    return lane_sum(kParts == 1 ? parts_[0] : parts_[0] + parts_[kParts - 1]);
  }

 private:
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> parts_[kParts] = {};
};

}  // namespace fastmine
