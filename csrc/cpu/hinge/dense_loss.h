// The block driver of the losses that need whole rows of distances.
//
// A block of rows is computed, a rule turns each row into weights, and the block's gradient is
// taken before the next block overwrites it.
#pragma once

#include "symmetric_loss.h"

namespace fastmine {

template <class T>
void dense_loss(const DenseRule<T>& rule, const DistanceRows<T>& rows, HingeOutput<T>& output) {
  if (SymmetricLoss<T>::applies(rule, rows)) return SymmetricLoss<T>(rows).run(rule, output);
  using Work = typename DenseRule<T>::Work;
  const Points<T>& points = rows.points;
  const int64_t blocks = ceil_div(points.anchor_count, kBlockRows);
  Buffer<int64_t> first_task(blocks + 1, 0);
  for (int64_t b = 0; b < blocks; ++b)
    first_task[b + 1] = first_task[b] + rule.tasks(b * kBlockRows);

  auto fill = [&](int64_t task, Work& work) {
    const int64_t block =
        std::upper_bound(first_task + 0, first_task + blocks, task) - first_task - 1;
    const int64_t first = block * kBlockRows;
    const int64_t count = std::min(kBlockRows, points.anchor_count - first);
    const auto [begin, end] = rule.columns(first);
    work.anchors.reset(points.first_anchor + first, count, begin, end);
    work.anchors.compute_distances();
    std::fill_n(work.totals, count, Totals{});
    rule.weigh(first, task - first_task[block], work);
  };
  const int orders = rule.symmetry() == rule.kTriangle ? 2 : 1;
  auto done = [&](const Work& work) {
    for (int64_t r = 0; r < work.anchors.count; ++r)
      output.add_anchor(work.anchors.first - points.first_anchor + r, work.totals[r], orders);
  };
  DenseGradient<T> gradient(rows, output.gradient, rule.symmetry() != rule.kWholeRows);
  gradient.run(first_task[blocks], rule.uses_positive_rows() ? 2 : 1, fill, done);
  output.write();
  gradient.write(rule.symmetry() == rule.kNone ? 1 : 2);
}

}  // namespace fastmine
