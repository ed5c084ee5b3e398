// Losses over a short list of triplets or pairs: batch-hard's picks, or the caller's own.
// Every distance and pull is by direct differences.
#pragma once

#include "loss_output.h"
#include "pair_costs.h"
#include "sparse_gradient.h"

namespace fastmine {

// An anchor's number and two slots, or −1 if it lacks one. For a pair, `last` is 1 if positive.
struct Item {
  int64_t anchor, first, last;
};

inline Item listed_item(const Batch& batch, int64_t i) {
  return {batch.listed[i], batch.listed[batch.listed_count + i],
          batch.listed[2 * batch.listed_count + i]};
}

// Counts a triplet, and writes its two edges.
template <class T>
FASTMINE_INLINE void add_exact_triplet(const Points<T>& points, const TripletRule& rule, Item item,
                                       double weight, Tally& tally, Edge* edges) {
  const int32_t a = points.first_anchor + item.anchor, p = item.first, n = item.last;
  Separation positive = points.separation(a, p), negative = points.separation(a, n);
  Separation other = rule.swap ? points.separation(p, n) : negative;
  const bool at_corner =
      nearly_equal(positive.distance + rule.margin, std::min(negative.distance, other.distance));
  if (points.in_floats &&
      (at_corner || (rule.swap && nearly_equal(negative.distance, other.distance)))) [[unlikely]] {
    positive.distance = points.distance(a, p), negative.distance = points.distance(a, n);
    other.distance = rule.swap ? points.distance(p, n) : negative.distance;
  }
  const bool swapped = other.distance < negative.distance;
  const Separation rival = swapped ? other : negative;
  const double slope =
      weight * tally.add_triplet(rule, positive.distance, negative.distance, rival.distance);
  edges[0] = {a, p, slope * distance_slope(positive.distance, points.metric), positive.close};
  edges[1] = {swapped ? p : a, n, -slope * distance_slope(rival.distance, points.metric),
              rival.close};
}

template <class T>
FASTMINE_INLINE void add_exact_pair(const Points<T>& points, const PairCosts<double>& costs,
                                    Item item, double weight, Tally& tally, Edge* edge) {
  const int32_t a = points.first_anchor + item.anchor, other = item.first;
  const auto [distance, close] = points.separation(a, other);
  const double slope = weight * costs.add_one(item.last, distance, tally);
  *edge = {a, other, slope * distance_slope(distance, points.metric), close};
}

template <class T, class ItemAt>
void sparse_loss(const Points<T>& points, const Objective& objective, int64_t count, ItemAt item_at,
                 LossOutput<T>& output) {
  const bool pairs = objective.mining == Mining::kPairs;
  const int64_t edges_each = pairs ? 1 : 2, step = points.rows_per_task();
  const PairCosts<double> pair_costs(objective.pairs);
  Buffer<Edge> edges(count * edges_each);
  Buffer<double> costs(output.per_anchor() ? count : 0);
  Buffer<Tally> tallies(ceil_div(count, step));
  auto add_range = [&](int64_t begin, int64_t end, int) {
    Tally tally;
    double cost = 0;
    for (int64_t i = begin; i < end; ++i) {
      const Item item = item_at(i);
      Edge* own = edges + i * edges_each;
      if (item.first < 0 || item.last < 0) {
        ++tally.left_out;
        std::fill_n(own, edges_each, Edge{});
      } else if (pairs) {
        add_exact_pair(points, pair_costs, item, output.weight(item.anchor), tally, own);
      } else {
        add_exact_triplet(points, objective.triplets, item, output.weight(item.anchor), tally, own);
      }
      if (output.per_anchor()) costs[i] = tally.cost;
      cost += std::exchange(tally.cost, 0);
    }
    tally.cost = cost;
    tallies[begin / step] = tally;
  };
  points.row_team(count).run_ranges(count, step, add_range, 0.99, 1);
  for (int64_t task = 0; task < ceil_div(count, step); ++task) output.add(tallies[task]);
  for (int64_t i = 0; output.per_anchor() && i < count; ++i)
    output.add_cost(item_at(i).anchor, costs[i]);
  const double factor = output.write();
  if (output.gradient.rows) {
    write_sparse_gradient(points, edges.data(), count * edges_each, factor, output.gradient);
  }
}

}  // namespace fastmine
