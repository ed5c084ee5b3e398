// The whole distance matrix of an unlabelled batch, and its gradient.
#pragma once

#include "dense_gradient.h"

namespace fastmine {

template <class T>
void write_matrix(const Points<T>& points, T* matrix) {
  const DistanceRows<T> rows(points);
  const int64_t columns = points.ref_count;
  auto write_block = [&](int64_t begin, int64_t end, int) {
    int32_t slots[kBlockRows];
    std::iota(slots, slots + (end - begin), points.first_anchor + begin);
    rows.compute(slots, end - begin, matrix + begin * columns, columns, 0, columns);
  };
  points.pair_team(points.anchor_count)
      .run_ranges(points.anchor_count, kBlockRows, write_block, 0, 1);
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
