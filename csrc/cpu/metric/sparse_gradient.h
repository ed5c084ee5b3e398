// The gradient of a loss that is a short list of weighted distances.
//
// The edges are sorted by the slot that they pull on. One thread then sums each row's pulls, in a
// fixed order, with no atomics.
#pragma once

#include "gradient_output.h"

namespace fastmine {

template <class T>
void write_sparse_gradient(const Points<T>& points, const Edge* edges, int64_t count, double factor,
                           const GradientOutput<T>& output) {
  struct Pull {
    int32_t other;
    bool close;
    double slope;
  };
  const int64_t first_slot = output.first_slot(points), slots = points.slot_count - first_slot;
  Buffer<int64_t> starts(slots + 1, 0);
  auto each_pull = [&](auto body) {
    for (const Edge* edge = edges; edge != edges + count; ++edge) {
      if (edge->slope == 0) continue;
      if (edge->first >= first_slot)
        body(edge->first - first_slot, Pull{edge->second, edge->close, edge->slope});
      if (edge->second >= first_slot)
        body(edge->second - first_slot, Pull{edge->first, edge->close, edge->slope});
    }
  };
  each_pull([&](int64_t target, Pull) { ++starts[target]; });
  std::partial_sum(starts + 0, starts + slots + 1, starts + 0);
  Buffer<Pull> pulls(starts[slots]);
  each_pull([&](int64_t target, Pull pull) { pulls[--starts[target]] = pull; });

  const int64_t padded = round_up(points.width, kLanes<T>);
  auto sum_pulls = [&]<class Sum>(int64_t target, Sum* sums) {
    const int64_t slot = first_slot + target;
    for (int64_t i = 0; i < padded; i += kLanes<Sum>) store(sums + i, Vec<Sum>{});
    for (const Pull* pull = pulls + starts[target]; pull != pulls + starts[target + 1]; ++pull) {
      const double size = std::fabs(pull->slope);
      if (sizeof(Sum) == 8 || pull->close || size < 1e-30 || size > 1e30) {
        points.add_pull(sums, slot, pull->other, pull->slope);
      } else {
        points.template add_pull<Sum>(sums, slot, pull->other, pull->slope);
      }
    }
    output.write(points, slot, sums, factor);
  };
  auto gather = [&](int64_t begin, int64_t end, int) {
    Buffer<T> sums(padded);
    Buffer<double> long_sums(padded);
    for (int64_t target = begin; target < end; ++target) {
      if (!points.holds_row(first_slot + target)) continue;
      const int64_t own = starts[target + 1] - starts[target];
      if (own == 0) {
        output.write_zeros(points, first_slot + target);
      } else if (points.in_floats && own <= 4 * kChain) {
        sum_pulls(target, sums.data());
      } else {
        sum_pulls(target, long_sums.data());
      }
    }
  };
  points.row_team(slots + count).run_ranges(slots, points.rows_per_task(), gather);
}

}  // namespace fastmine
