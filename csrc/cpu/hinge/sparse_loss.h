// Losses over a short list of triplets or pairs: batch-hard's picks, or the caller's own.
// Every distance and its gradient come from direct differences.
#pragma once

#include "hinge_output.h"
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

// How many distances a triplet or a pair has.
template <class AnyRule>
constexpr int kEdgesEach = std::is_same_v<AnyRule, PairRule> ? 1 : 2;

// Counts a triplet, and writes its two edges.
template <class T>
FASTMINE_INLINE void add_exact(const Points<T>& points, const TripletRule& rule, Item item,
                               double weight, Totals& totals, Edge* edges) {
  const int32_t a = points.first_anchor + item.anchor, p = item.first, n = item.last;
  Separation positive = points.separation(a, p), negative = points.separation(a, n);
  Separation other = rule.swap ? points.separation(p, n) : negative;
  // A cost that is small beside its distances would be left with their rounding.
  const double nearest = std::min(negative.distance, other.distance);
  const bool at_corner =
      std::fabs(positive.distance + rule.margin - nearest) <= std::fabs(nearest) / 64;
  if (points.in_floats &&
      (at_corner || (rule.swap && nearly_equal(negative.distance, other.distance)))) [[unlikely]] {
    positive.distance = points.distance(a, p), negative.distance = points.distance(a, n);
    other.distance = rule.swap ? points.distance(p, n) : negative.distance;
  }
  const bool swapped = other.distance < negative.distance;
  const Separation nearer = swapped ? other : negative;
  const double slope =
      weight * totals.add_triplet(rule, positive.distance, negative.distance, nearer.distance);
  edges[0] = {a, p, slope * distance_slope(positive.distance, points.metric), positive.close};
  edges[1] = {swapped ? p : a, n, -slope * distance_slope(nearer.distance, points.metric),
              nearer.close};
}

template <class T>
FASTMINE_INLINE void add_exact(const Points<T>& points, const PairCosts<double>& costs, Item item,
                               double weight, Totals& totals, Edge* edge) {
  const int32_t a = points.first_anchor + item.anchor, other = item.first;
  const auto [distance, close] = points.separation(a, other);
  const double slope = weight * costs.add_one(item.last, distance, totals);
  *edge = {a, other, slope * distance_slope(distance, points.metric), close};
}

template <class T, class AnyRule, class ItemAt>
void sparse_loss(const Points<T>& points, const AnyRule& rule, int64_t count, ItemAt item_at,
                 HingeOutput<T>& output) {
  constexpr int kEdges = kEdgesEach<AnyRule>;
  const std::conditional_t<kEdges == 1, PairCosts<double>, TripletRule> hinge(rule);
  const int64_t step = points.rows_per_task();
  Buffer<Edge> edges(count * kEdges);
  Buffer<double> costs(output.per_anchor() ? count : 0);
  Buffer<Totals> by_task(ceil_div(count, step));
  auto add_range = [&](int64_t begin, int64_t end, int) {
    Totals totals;
    double cost = 0, margin_slope = 0;
    for (int64_t i = begin; i < end; ++i) {
      const Item item = item_at(i);
      const double weight = output.weight(item.anchor);
      if (item.first < 0 || item.last < 0) {
        ++totals.left_out;
        std::fill_n(edges + i * kEdges, kEdges, Edge{});
      } else {
        add_exact(points, hinge, item, weight, totals, edges + i * kEdges);
      }
      if (output.per_anchor()) costs[i] = totals.cost;
      cost += std::exchange(totals.cost, 0);
      margin_slope += weight * std::exchange(totals.margin_slope, 0);
    }
    totals.cost = cost, totals.margin_slope = margin_slope;
    by_task[begin / step] = totals;
  };
  points.row_pool(count).run_ranges(count, step, add_range, 0.99, 1);
  for (int64_t task = 0; task < ceil_div(count, step); ++task) output.add(by_task[task]);
  for (int64_t i = 0; output.per_anchor() && i < count; ++i)
    output.add_cost(item_at(i).anchor, costs[i]);
  output.write();
  if (output.gradient.rows)
    write_sparse_gradient(points, edges.data(), count * kEdges, output.gradient);
}

}  // namespace fastmine
