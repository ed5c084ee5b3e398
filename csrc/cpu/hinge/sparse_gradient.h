// The gradient of a loss that is a short list of weighted distances.
//
// Each edge gives a term to both of its slots. The terms are sorted by slot, and one thread sums
// each row's, in a fixed order, with no atomics.
#pragma once

#include "cpu/distances/gradient_output.h"

namespace fastmine {

template <class T>
void write_sparse_gradient(const Points<T>& points, const Edge* edges, int64_t count,
                           const GradientOutput<T>& output) {
  struct Term {
    int32_t other;
    bool close;
    double slope;
  };
  const int64_t first_slot = output.first_slot(points), slots = points.slot_count - first_slot;
  Buffer<int64_t> starts(slots + 1, 0);
  auto each_term = [&](auto body) {
    for (const Edge* edge = edges; edge != edges + count; ++edge) {
      if (edge->slope == 0) continue;
      if (edge->first >= first_slot)
        body(edge->first - first_slot, Term{edge->second, edge->close, edge->slope});
      if (edge->second >= first_slot)
        body(edge->second - first_slot, Term{edge->first, edge->close, edge->slope});
    }
  };
  each_term([&](int64_t target, Term) { ++starts[target]; });
  std::partial_sum(starts + 0, starts + slots + 1, starts + 0);
  Buffer<Term> terms(starts[slots]);
  each_term([&](int64_t target, Term term) { terms[--starts[target]] = term; });

  const int64_t padded = round_up(points.width, kLanes<T>);
  auto sum_terms = [&]<class Sum>(int64_t target, Sum* sums) {
    const int64_t slot = first_slot + target;
    for (int64_t i = 0; i < padded; i += kLanes<Sum>) store(sums + i, Vec<Sum>{});
    for (const Term* term = terms + starts[target]; term != terms + starts[target + 1]; ++term) {
      points.add_gradient(sums, slot, term->other, term->slope, term->close);
    }
    output.write(points, slot, sums, 1);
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
        sum_terms(target, sums.data());
      } else {
        sum_terms(target, long_sums.data());
      }
    }
  };
  points.row_pool(slots + count).run_ranges(slots, points.rows_per_task(), gather);
}

}  // namespace fastmine
