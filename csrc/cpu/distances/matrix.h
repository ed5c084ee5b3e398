// The whole distance matrix, by slot.
#pragma once

#include "distance_rows.h"

namespace fastmine {

// `share` is its part of the whole call, for a progress bar.
template <class T>
void write_matrix(const DistanceRows<T>& rows, T* matrix, int64_t stride, double share = 1) {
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
    T* block = matrix + first * stride;
    rows.compute(slots, count, block, stride, begin, end);
    for (int64_t j = std::max(begin, first + count); points.alone && j < end; j += kLanes<T>) {
      for (int64_t r = 0; r < count; r += kLanes<T>) {
        transpose_block(
            block + r * stride + j, stride, kLanes<T>, end - j,
            [&](int k, Vec<T> line) { store(matrix + (j + k) * stride + first + r, line); });
      }
    }
  };
  points.pair_pool(points.anchor_count).run(down * across, write_block, 0, share);
}

}  // namespace fastmine
