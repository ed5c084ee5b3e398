// The whole distance matrix of an unlabelled batch, and its gradient.
#pragma once

#include "dense_gradient.h"

namespace fastmine {

template <class T>
void write_matrix(const Points<T>& points, T* matrix) {
  const DistanceRows<T> rows(points);
  const int64_t columns = points.ref_count;
  // A symmetric matrix is computed from its diagonal squares rightwards, and mirrored.
  constexpr int64_t kSquare = 4 * kBlockRows;
  static_assert(kSquare % DistanceRows<T>::kPanel == 0);
  const int64_t across = ceil_div(columns, kSquare),
                down = ceil_div(points.anchor_count, kBlockRows);
  auto write_block = [&](int64_t task, int) {
    const int64_t first = task / across * kBlockRows, begin = task % across * kSquare;
    const int64_t count = std::min(kBlockRows, points.anchor_count - first);
    const int64_t end = std::min(columns, begin + kSquare);
    if (points.alone && end <= first) return;
    int32_t slots[kBlockRows];
    std::iota(slots, slots + count, points.first_anchor + first);
    T* block = matrix + first * columns;
    rows.compute(slots, count, block, columns, begin, end);
    for (int64_t j = begin; points.alone && begin > first && j < end; j += kLanes<T>) {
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
void write_matrix_gradient(const Points<T>& points, const T* matrix, const T* upstream,
                           const GradientOutput<T>& output) {
  const DistanceRows<T> rows(points);
  const int64_t columns = points.ref_count;
  DenseGradient<T> gradient(rows, output, points.alone);
  auto fill = [&](int64_t task, typename DenseGradient<T>::Work& work) {
    WeightBlock<T>& block = work.anchors;
    const int64_t first = task * kBlockRows,
                  count = std::min(kBlockRows, points.anchor_count - first);
    block.reset(points.first_anchor + first, count, 0, columns);
    auto copy_row = [&](const T* from, T* to, T padding) {
      std::fill(std::copy_n(from, columns, to), to + rows.padded_count, padding);
    };
    for (int64_t r = 0; r < count; ++r) {
      copy_row(matrix + (first + r) * columns, block.distances(r), kInfinity<T>);
      copy_row(upstream + (first + r) * columns, block.weights(r), 0);
    }
    // A symmetric matrix feels only the symmetric part of its upstream gradient.
    for (int64_t j = 0; points.alone && j < columns; j += kLanes<T>) {
      each_vector<kLanes<T>>(count, [&](int64_t r, int64_t n) {
        transpose_block(upstream + j * columns + first + r, columns, columns - j, n,
                        [&](int k, Vec<T> mirror) {
                          T* weights = block.weights(r + k) + j;
                          store(weights, (load(weights) + mirror) / 2);
                        });
      });
    }
  };
  gradient.run(ceil_div(points.anchor_count, kBlockRows), 1, fill, [](const auto&) {});
  gradient.write(1);
}

}  // namespace fastmine
