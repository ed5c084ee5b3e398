// The gradient of Σ weights·distances, given both whole matrices.
//
// A block of anchors finishes its own rows. Its gradient for the references goes to the sums of its
// stripe of blocks, and the stripes are added in order at the end, so no thread waits for another.
#pragma once

#include <bit>
#include <vector>

#include "weight_block.h"

namespace fastmine {

// As many stripes as leave their sums no larger than the anchors, or than half of a matrix.
inline int64_t stripe_count(int64_t anchors, int64_t refs, int64_t width) {
  const uint64_t room = anchors / std::min(refs, 2 * width);
  return std::bit_floor(std::clamp<uint64_t>(room, 1, 32));
}

template <class T>
struct MatrixPair {
  const T *distances, *weights;
  bool transposed;  // whether a row of theirs is a reference's
};

template <class T>
void read_block(const Points<T>& points, const MatrixPair<T>& pair, int64_t first,
                WeightBlock<T>& block) {
  const int64_t count = std::min(kBlockRows, points.anchor_count - first),
                columns = points.ref_count;
  block.reset(points.first_anchor + first, count, 0, columns);
  // Calls use(r, j, vector) with the block's columns of a matrix, laid out as rows.
  auto each_turned = [&](const T* matrix, auto use) {
    for (int64_t j = 0; j < columns; j += kLanes<T>) {
      each_vector<kLanes<T>>(count, [&](int64_t r, int64_t n) {
        transpose_block(matrix + j * points.anchor_count + first + r, points.anchor_count,
                        columns - j, n, [&](int k, Vec<T> line) { use(r + k, j, line); });
      });
    }
  };
  if (pair.transposed) {
    block.clear_weights();
    block.pad_distances();
    each_turned(pair.distances,
                [&](int64_t r, int64_t j, Vec<T> d) { store(block.distances(r) + j, d); });
  } else {
    block.copy_distances(pair.distances + first * columns);
    block.copy_weights(pair.weights + first * columns);
  }
  // In a symmetric matrix a row is also a column, and its diagonal has no gradient.
  if (pair.transposed || points.alone) {
    each_turned(pair.weights, [&](int64_t r, int64_t j, Vec<T> weight) {
      store(block.weights(r) + j, load(block.weights(r) + j) + weight);
    });
  }
  for (int64_t r = 0; points.alone && points.metric != Metric::kDot && r < count; ++r) {
    block.weights(r)[first + r] = 0;
  }
}

// Here either of the output's sides may be null.
template <class T>
void write_matrix_gradient(const DistanceRows<T>& rows, const MatrixPair<T>& pair,
                           const GradientOutput<T>& output) {
  const Points<T>& points = rows.points;
  const int64_t blocks = ceil_div(points.anchor_count, kBlockRows), refs = points.ref_count;
  const int64_t stripes =
      output.refs ? std::min(blocks, stripe_count(points.anchor_count, refs, points.width))
                  : blocks;
  const int64_t stripe_size = output.refs ? refs * rows.stride : 0;
  Buffer<T> ref_sums(stripes * stripe_size);

  const ThreadPool pool =
      points.pool.sized_for(double(points.anchor_count) * (refs + 64) * (points.width + 16));
  std::vector<WeightBlock<T>> scratch;
  for (int64_t i = 0; i < std::min<int64_t>(pool.size, stripes); ++i) scratch.emplace_back(rows);
  auto sum_stripe = [&](int64_t stripe, int worker) {
    WeightBlock<T>& block = scratch[worker];
    T* sums = ref_sums + stripe * stripe_size;
    std::fill_n(sums, stripe_size, T(0));
    for (int64_t b = stripe * blocks / stripes; b < (stripe + 1) * blocks / stripes; ++b) {
      ThreadPool::stop_if_asked();
      read_block(points, pair, b * kBlockRows, block);
      block.sum_row_gradients(output.rows != nullptr);
      for (int64_t r = 0; output.rows && r < block.count; ++r) {
        write_gradient(rows, block.first + r, block.own(r), output, 1);
      }
      for (int64_t slot = 0; output.refs && slot < refs; slot += kTileColumns) {
        block.add_column_gradients(sums + slot * rows.stride, slot);
      }
    }
  };
  pool.run(stripes, sum_stripe, 0, 1);
  if (!output.refs) return;

  auto write_refs = [&](int64_t begin, int64_t end, int) {
    for (int64_t slot = begin; slot < end; ++slot) {
      T* total = ref_sums + slot * rows.stride;
      for (int64_t stripe = 1; stripe < stripes; ++stripe)
        add_row(total, total + stripe * stripe_size, rows.padded_width);
      write_gradient(rows, slot, total, output, 1);
    }
  };
  points.row_pool(refs * stripes).run_ranges(refs, points.rows_per_task(), write_refs);
}

}  // namespace fastmine
