// A pair rule's costs over a run of distances, and w = ∂cost/∂d for each.
#pragma once

#include "anchor_row.h"
#include "tally.h"

namespace fastmine {

// All the pairs are positive, or all negative. An infinite distance is no pair, and pads the run to
// whole vectors.
template <class T>
Tally pair_costs(const PairRule& rule, bool positive, const T* distances, int64_t count,
                 T* weights) {
  using V = Vec<T>;
  constexpr int64_t kShortRun = 32 * kLanes<T>;  // summed in T, with no harm
  const T sign = positive ? 1 : -1, margin = positive ? rule.positive_margin : rule.negative_margin;
  const T low = positive ? at_most<T>(rule.positives_beyond) : -kInfinity<T>;
  const T high = positive ? kInfinity<T> : less_than<T>(rule.negatives_within);
  const T gain = sign * rule.weight * rule.power;
  const bool squares = rule.power == 2;
  WideSum<T> costs, mined_distances;
  Mask<T> mined{}, active{};
  for (int64_t begin = 0; begin < count; begin += kShortRun) {
    V cost_sum{}, distance_sum{};
    for (int64_t j = begin; j < std::min(count, begin + kShortRun); j += kLanes<T>) {
      const V d = load(distances + j);
      const Mask<T> is_mined = (d >= low ? d : high) < high;
      const V excess = is_mined ? vmax((d - margin) * sign, V{}) : V{};
      const V slope = squares ? excess : (excess > 0 ? splat(T(1)) : V{});
      store(weights + j, slope * gain);
      cost_sum = fma(slope, excess, cost_sum);
      distance_sum += is_mined ? d : V{};
      mined -= is_mined;
      active -= excess > 0;
    }
    costs += cost_sum, mined_distances += distance_sum;
  }
  Tally tally{rule.weight * costs.total(), double(lane_sum(mined)), double(lane_sum(active))};
  tally.distances[!positive] = mined_distances.total();
  tally.counts[!positive] = tally.mined;
  return tally;
}

// Counts one pair, and returns its w.
inline double add_pair(const PairRule& rule, bool positive, double distance, Tally& tally) {
  double distances[kLanes<double>], weights[kLanes<double>];
  store(distances, iota<double>() == 0 ? distance : splat(kInfinity<double>));
  tally += pair_costs(rule, positive, distances, 1, weights);
  return weights[0];
}

}  // namespace fastmine
