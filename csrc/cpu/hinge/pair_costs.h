// A pair rule's costs, and w = ∂cost/∂d for each pair.
#pragma once

#include <tuple>

#include "cpu/distances/anchor_row.h"
#include "totals.h"

namespace fastmine {

template <class T>
class PairCosts {
 public:
  explicit PairCosts(const PairRule& rule)
      : weight_(rule.weight),
        squares_(rule.power == 2),
        sides_{{-1, T(rule.margin), -kInfinity<T>, less_than<T>(rule.negatives_within),
                T(-rule.weight * rule.power)},
               {1, T(rule.positive_margin), at_most<T>(rule.positives_beyond), kInfinity<T>,
                T(rule.weight * rule.power)}} {}

  // Counts a run of pairs that are all positive, or all negative, and writes their weights. An
  // infinite distance is no pair.
  FASTMINE_INLINE Totals add_run(bool positive, const T* distances, int64_t count,
                                 T* weights) const {
    using V = Vec<T>;
    const Side side = sides_[positive];
    WideSum<T> costs, slopes, mined_distances;
    Mask<T> mined{}, active{};
    for (int64_t begin = 0; begin < count; begin += kShortRun<T>) {
      V cost_sum{}, slope_sum{}, distance_sum{};
      each_vector<kLanes<T>>(std::min(kShortRun<T>, count - begin),
                             [&](int64_t j, int64_t n) FASTMINE_INLINE_LAMBDA {
                               V d = load_first(distances + begin + j, n);
                               if (n < kLanes<T>) d = iota<T>() < T(n) ? d : kInfinity<T>;
                               const auto [is_mined, excess, slope] = terms(side, d);
                               store_first(weights + begin + j, slope * side.gain, n);
                               cost_sum = fma(slope, excess, cost_sum);
                               slope_sum += slope;
                               distance_sum += is_mined ? d : V{};
                               mined -= is_mined;
                               active -= excess > 0;
                             });
      costs += cost_sum, slopes += slope_sum, mined_distances += distance_sum;
    }
    Totals totals;
    totals.add_pairs(positive, lane_sum(mined), lane_sum(active), weight_ * costs.total(),
                     mined_distances.total());
    if (!positive) totals.margin_slope = -side.gain * slopes.total();
    return totals;
  }

  // Counts one pair, and returns its w.
  FASTMINE_INLINE T add_one(bool positive, T distance, Totals& totals) const {
    // As the shortest vector, so that no step is a branch.
    const auto [is_mined, excess, slope] =
        terms(sides_[positive], Vec<T, 16 / sizeof(T)>{distance});
    const T mined = -is_mined[0];
    totals.add_pairs(positive, mined, excess[0] > 0, weight_ * slope[0] * excess[0],
                     mined * distance);
    const T weight = slope[0] * sides_[positive].gain;
    totals.margin_slope -= weight * !positive;
    return weight;
  }

 private:
  struct Side {
    T sign, margin, low, high, gain;  // mined if low ≤ d < high
  };

  // Whether each pair is mined, how far it is past its margin, and its cost ÷ (weight·excess).
  template <class V>
  FASTMINE_INLINE auto terms(const Side& side, V d) const {
    const auto is_mined = (d >= side.low ? d : side.high) < side.high;
    const V excess = is_mined ? vmax((d - side.margin) * side.sign, V{}) : V{};
    const V slope = squares_ ? excess : (excess > 0 ? V{} + 1 : V{});
    return std::tuple(is_mined, excess, slope);
  }

  const double weight_;
  const bool squares_;
  const Side sides_[2];  // negatives, then positives
};

}  // namespace fastmine
