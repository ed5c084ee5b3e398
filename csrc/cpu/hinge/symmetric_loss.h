// The driver of the dense losses for a batch that is its own references, and whose matrix is small
// enough to keep.
//
// The distances are symmetric, so half of them are computed. A block's coefficients C then take the
// place of its distances, and one product with C + Cᵀ gives the whole gradient. That makes one and
// a half matrix products instead of three.
#pragma once

#include "cpu/distances/matrix.h"
#include "dense_rule.h"

namespace fastmine {

template <class T>
class SymmetricLoss {
 public:
  static bool applies(const DenseRule<T>& rule, const DistanceRows<T>& rows) {
    const int64_t count = rows.points.anchor_count, width = rows.points.width;
    const int64_t bytes = count * rows.row_stride * sizeof(T);
    // It may be as large as a few copies of the rows, or have a fixed size. That is smaller for
    // narrow rows, whose products cost less than passes over a matrix that is in no cache.
    constexpr int64_t kCopies = 4, kNarrow = 128;
    const bool small =
        count <= kCopies * width || bytes <= kMostRowBytes / kNarrow * std::min(width, kNarrow);
    return small && count > kBlockRows && rows.points.alone && !rule.swaps() &&
           rule.symmetry() != rule.kTriangle;
  }

  explicit SymmetricLoss(const DistanceRows<T>& rows)
      : rows_(rows),
        count_(rows.points.anchor_count),
        stride_(rows.row_stride),
        tiles_across_(rows.padded_count / kTileColumns),
        pool_(rows.points.pair_pool(count_)),
        matrix_(count_ * stride_),
        close_(count_ * tiles_across_) {}

  void run(const DenseRule<T>& rule, HingeOutput<T>& output) {
    write_matrix(rows_, matrix_.data(), stride_, 0.3);
    weigh(rule, output);
    if (!output.gradient.rows) return;
    auto sum_block = [&](int64_t begin, int64_t end, int) {
      write_block(begin, end, output.gradient);
    };
    pool_.run_ranges(count_, kBlockRows, sum_block, 0.6, 1);
  }

 private:
  using Work = typename DenseRule<T>::Work;

  T* at(int64_t slot, int64_t column) const { return matrix_ + slot * stride_ + column; }
  uint64_t& close(int64_t slot, int64_t column) const {
    return close_[slot * tiles_across_ + column / kTileColumns];
  }

  void weigh(const DenseRule<T>& rule, HingeOutput<T>& output) {
    Buffer<Totals> totals(count_);
    auto weigh_block = [&](int64_t first, int64_t end, int) {
      Work work{WeightBlock<T>(rows_, at(first, 0)), {}, {}, {}};
      WeightBlock<T>& block = work.anchors;
      block.reset(first, end - first, 0, count_);
      block.pad_distances();
      rule.weigh(first, 0, work);
      std::copy_n(work.totals, block.count, totals + first);
      for (int64_t slot = first; output.gradient.rows && slot < end; ++slot) {
        for (int64_t j = 0; j < count_; j += kTileColumns) {
          const T* weights = block.weights(slot - first) + j;
          close(slot, j) = to_coefficients(rows_, slot, j, at(slot, j), weights, at(slot, j));
        }
      }
    };
    pool_.run_ranges(count_, kBlockRows, weigh_block, 0.3, 0.6);
    for (int64_t anchor = 0; anchor < count_; ++anchor) output.add_anchor(anchor, totals[anchor]);
    output.write();
  }

  // Distances are symmetric bit for bit, so (i, j) is a close pair just if (j, i) is one.
  void write_block(int64_t first, int64_t end, const GradientOutput<T>& output) const {
    const int64_t count = end - first;
    Buffer<T> sums(count * rows_.stride, T(0));
    Buffer<T> values(kBlockRows * kTileColumns), close_weights(kBlockRows * kTileColumns);
    for (int64_t column = 0; column < count_; column += kTileColumns) {
      add_transposed(first, count, column, values);
      const WeightTile<T> tile(rows_, {first, count, column, values, close_weights, kTileColumns},
                               [&](int64_t r) { return close(first + r, column); });
      const int64_t next = column + kTileColumns, more = std::min(kTileColumns, count_ - next);
      tile.add_row_gradients(
          sums, more <= 0 ? Prefetcher<T>()
                          : Prefetcher<T>(
                                {{{at(next, first), stride_, more, count},
                                  {at(first, next), stride_, count, kTileColumns},
                                  {rows_.centred(next), rows_.stride, more, rows_.padded_width}}}));
    }
    for (int64_t r = 0; r < count; ++r) output.prefetch(rows_.points, first + r);
    for (int64_t r = 0; r < count; ++r)
      write_gradient(rows_, first + r, sums + r * rows_.stride, output, 1);
  }

  // Writes a tile of C + Cᵀ.
  void add_transposed(int64_t first, int64_t count, int64_t column, T* tile) const {
    for (int64_t j = 0; j < kTileColumns; j += kLanes<T>) {
      const int64_t rows = count_ - column - j;
      each_vector<kLanes<T>>(count, [&](int64_t r, int64_t n) FASTMINE_INLINE_LAMBDA {
        const T *own = at(first + r, column + j),
                *mirrored = at(rows > 0 ? column + j : 0, first + r);
        transpose_block(mirrored, stride_, rows, n, [&](int k, Vec<T> line) FASTMINE_INLINE_LAMBDA {
          store(tile + (r + k) * kTileColumns + j, load(own + k * stride_) + line);
        });
      });
    }
  }

  const DistanceRows<T>& rows_;
  const int64_t count_, stride_, tiles_across_;
  const ThreadPool pool_;
  Buffer<T> matrix_;        // distances, and then coefficients
  Buffer<uint64_t> close_;  // a bit for each close pair, whose entry is its weight
};

}  // namespace fastmine
