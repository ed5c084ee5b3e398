// The whole distance matrix, by slot, and its gradient.
#pragma once

#include "dense_gradient.h"

namespace fastmine {

template <class T>
void write_matrix(const DistanceRows<T>& rows, T* matrix) {
  const Points<T>& points = rows.points;
  const int64_t columns = points.ref_count;
  // A symmetric matrix is computed from its diagonal rightwards, and mirrored.
  constexpr int64_t kPanel = DistanceRows<T>::kPanel, kStretch = 4 * kBlockRows;
  static_assert(kStretch % kPanel == 0 && kBlockRows % kLanes<T> == 0);
  const int64_t across = ceil_div(columns, kStretch),
                down = ceil_div(points.anchor_count, kBlockRows);
  auto write_block = [&](int64_t task, int) {
    const int64_t first = task / across * kBlockRows, start = task % across * kStretch;
    const int64_t count = std::min(kBlockRows, points.anchor_count - first);
    const int64_t begin = points.alone ? std::max(start, first) : start,
                  end = std::min(columns, start + kStretch);
    if (begin >= end) return;
    int32_t slots[kBlockRows];
    std::iota(slots, slots + count, points.first_anchor + first);
    T* block = matrix + first * columns;
    rows.compute(slots, count, block, columns, begin, end);
    for (int64_t j = std::max(begin, first + count); points.alone && j < end; j += kLanes<T>) {
      for (int64_t r = 0; r < count; r += kLanes<T>) {
        transpose_block(
            block + r * columns + j, columns, kLanes<T>, end - j,
            [&](int k, Vec<T> line) { store(matrix + (j + k) * columns + first + r, line); });
      }
    }
  };
  points.pair_team(points.anchor_count).run(down * across, write_block, 0, 1);
}

template <class T>
void write_matrix_gradient(const DistanceRows<T>& rows, const T* matrix, const T* upstream,
                           const GradientOutput<T>& output, double factor) {
  const Points<T>& points = rows.points;
  const int64_t columns = points.ref_count;
  DenseGradient<T> gradient(rows, output, !points.alone);
  auto fill = [&](int64_t task, typename DenseGradient<T>::Work& work) {
    WeightBlock<T>& block = work.anchors;
    const int64_t first = task * kBlockRows,
                  count = std::min(kBlockRows, points.anchor_count - first);
    block.reset(points.first_anchor + first, count, 0, columns);
    block.copy_distances(matrix + first * columns);
    block.copy_weights(upstream + first * columns);
    // In a symmetric matrix, a row is also a column.
    for (int64_t j = 0; points.alone && j < columns; j += kLanes<T>) {
      each_vector<kLanes<T>>(count, [&](int64_t r, int64_t n) {
        transpose_block(upstream + j * columns + first + r, columns, columns - j, n,
                        [&](int k, Vec<T> mirror) {
                          T* weights = block.weights(r + k) + j;
                          store(weights, load(weights) + mirror);
                        });
      });
    }
    for (int64_t r = 0; points.alone && points.metric != Metric::kDot && r < count; ++r) {
      block.weights(r)[first + r] = 0;  // no row pulls on itself
    }
  };
  gradient.run(ceil_div(points.anchor_count, kBlockRows), 1, fill, [](const auto&) {});
  gradient.write(factor);
}

}  // namespace fastmine
