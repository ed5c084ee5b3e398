// The gradient of a loss that is a short list of weighted distances.
//
// The edges are sorted by the slot that they pull on. One thread then sums each row's pulls, in
// doubles and in a fixed order, with no atomics.
#pragma once

#include "gradient_output.h"

namespace fastmine {

template <class T>
void write_sparse_gradient(const Points<T>& points, const Edge* edges, int64_t count, double factor,
                           const GradientOutput<T>& output) {
  struct Pull {
    int32_t other;
    double slope;
  };
  const int64_t first_slot = output.first_slot(points), slots = points.slot_count - first_slot;
  Buffer<int64_t> starts(slots + 1, 0);
  auto each_pull = [&](auto body) {
    for (const Edge* edge = edges; edge != edges + count; ++edge) {
      if (edge->slope == 0) continue;
      if (edge->first >= first_slot)
        body(edge->first - first_slot, Pull{edge->second, edge->slope});
      if (edge->second >= first_slot)
        body(edge->second - first_slot, Pull{edge->first, edge->slope});
    }
  };
  each_pull([&](int64_t target, Pull) { ++starts[target]; });
  std::partial_sum(starts + 0, starts + slots + 1, starts + 0);
  Buffer<Pull> pulls(starts[slots]);
  each_pull([&](int64_t target, Pull pull) { pulls[--starts[target]] = pull; });

  const int64_t padded = round_up(points.width, kDoubles);
  auto gather = [&](int64_t begin, int64_t end, int) {
    Buffer<double> sums(padded);
    for (int64_t target = begin; target < end; ++target) {
      const int64_t slot = first_slot + target;
      if (!points.holds_row(slot)) continue;
      std::fill_n(sums.data(), padded, 0.0);
      for (int64_t p = starts[target]; p < starts[target + 1]; ++p) {
        points.add_pull(sums.data(), slot, pulls[p].other, pulls[p].slope);
      }
      output.write(points, slot, sums.data(), factor);
    }
  };
  points.row_team(slots + count).run_ranges(slots, points.rows_per_task(), gather);
}

}  // namespace fastmine
