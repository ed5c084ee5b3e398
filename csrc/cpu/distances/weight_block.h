// A block of whole rows of distances and weights, and its share in the gradient, a tile at a time.
#pragma once

#include "gradient_output.h"
#include "weight_tile.h"

namespace fastmine {

// Writes a slot's gradient from the sum of its terms. Those used offsets from the clusters'
// origins, so the gaps between the origins are added first.
template <class T>
void write_gradient(const DistanceRows<T>& rows, int64_t slot, T* sums,
                    const GradientOutput<T>& output, double factor) {
  const ClusterOrigins<T>& clusters = rows.clusters;
  for (int other = 0, own = clusters.of(slot); other < clusters.count(); ++other) {
    if (other == own) continue;
    const double weight = sums[rows.first_flag + other];
    each_vector<kDoubles>(rows.points.width, [&](int64_t i, int64_t n) {
      const Vec<double> gap = clusters.between(other, own, i, n);
      store(sums + i, narrow<T>(fma(gap, splat(weight), load_as<double>(sums + i))));
    });
  }
  output.write(rows.points, slot, sums, factor);
}

// Up to kBlockRows consecutive slots' distances and weights.
template <class T>
class WeightBlock {
 public:
  // The distances may lie in the caller's memory.
  explicit WeightBlock(const DistanceRows<T>& rows, T* distances = nullptr)
      : rows_(rows),
        height_(std::min(kBlockRows, round_up(rows.points.slot_count, kTileRows))),
        own_distances_(distances ? 0 : height_ * rows.row_stride),
        weights_(height_ * rows.row_stride),
        distances_(distances ? distances : own_distances_),
        tiles_(rows.padded_count / kTileColumns),
        own_(height_ * rows.stride) {}

  // Only the tiles that meet [begin, end) will have weights.
  void reset(int64_t first_slot, int64_t slots, int64_t begin, int64_t end) {
    first = first_slot, count = slots;
    begin_ = begin / kTileColumns * kTileColumns, end_ = end, first_used_ = begin;
  }

  void compute_distances() {
    int32_t slots[kBlockRows];
    std::iota(slots, slots + count, first);
    pad_distances();
    if (count) rows_.compute(slots, count, distances_, rows_.row_stride, first_used_, end_);
  }

  // The first and last tiles may be written only in part.
  void pad_distances() {
    for (int64_t r = 0; r < count; ++r) {
      std::fill(distances(r) + begin_, distances(r) + first_used_, kInfinity<T>);
      std::fill(distances(r) + end_, distances(r) + round_up(end_, kTileColumns), kInfinity<T>);
    }
  }

  // From the block's rows of a whole matrix.
  void copy_distances(const T* from) { copy_rows(from, distances_, kInfinity<T>); }
  void copy_weights(const T* from) { copy_rows(from, weights_, 0); }

  T* distances(int64_t r) const { return distances_ + r * rows_.row_stride; }
  T* weights(int64_t r) const { return weights_ + r * rows_.row_stride; }
  T* own(int64_t r) const { return own_ + r * rows_.stride; }  // a row's gradient
  void clear_weights() {
    for (int64_t r = 0; r < count; ++r)
      std::fill(weights(r) + begin_, weights(r) + round_up(end_, kTileColumns), T(0));
  }

  // Once the weights are written: prepares them, and sums the gradients of the block's own rows.
  void sum_row_gradients(bool wanted = true) {
    std::fill_n(own_.data(), wanted * count * rows_.stride, T(0));
    for (int64_t j = begin_; j < end_; j += kTileColumns) {
      auto convert = [&](int64_t r) FASTMINE_INLINE_LAMBDA {
        T* w = weights(r) + j;
        return to_coefficients(rows_, first + r, j, distances(r) + j, w, w);
      };
      const auto* tile = new (tiles_ + j / kTileColumns) WeightTile<T>(
          rows_, {first, count, j, weights_ + j, distances_ + j, rows_.row_stride}, convert);
      if (!wanted) continue;
      const int64_t next = j + kTileColumns, more = next_columns(j);
      tile->add_row_gradients(
          own_,
          !more ? Prefetcher<T>()
                : Prefetcher<T>({{{weights_ + next, rows_.row_stride, count, kTileColumns},
                                  {distances_ + next, rows_.row_stride, count, kTileColumns},
                                  {rows_.centred(next), rows_.stride, more, rows_.padded_width}}}));
    }
  }

  // Adds the block's share to the kTileColumns rows of `gradient` that start at a slot.
  void add_to(T* gradient, int64_t slot, bool with_columns) const {
    for (int64_t s = std::max(slot, first); s < std::min(slot + kTileColumns, first + count); ++s) {
      add_row(gradient + (s - slot) * rows_.stride, own(s - first), rows_.padded_width);
    }
    if (with_columns && count && begin_ <= slot && slot < end_)
      add_column_gradients(gradient, slot);
  }

  // Adds just its gradient for the references among them.
  void add_column_gradients(T* gradient, int64_t slot) const {
    const int64_t next = slot + kTileColumns, more = next_columns(slot);
    tiles_[slot / kTileColumns].add_column_gradients(
        gradient,
        !more ? Prefetcher<T>()
              : Prefetcher<T>({{{weights_ + next, rows_.row_stride, count, kTileColumns},
                                {gradient + kTileColumns * rows_.stride, rows_.stride, more,
                                 rows_.padded_width},
                                {rows_.centred(next), rows_.stride, more, rows_.padded_width}}}));
  }

  int64_t first = 0, count = 0;

 private:
  // How many of the next tile's columns to prefetch. Only a product takes long enough to hide that.
  int64_t next_columns(int64_t column) const {
    if (!tiles_[column / kTileColumns].is_dense()) return 0;
    return std::clamp<int64_t>(end_ - column - kTileColumns, 0, kTileColumns);
  }

  void copy_rows(const T* from, T* to, T padding) const {
    const int64_t columns = rows_.points.ref_count;
    for (int64_t r = 0; r < count; ++r, from += columns, to += rows_.row_stride) {
      std::fill(std::copy_n(from, columns, to), to + rows_.padded_count, padding);
    }
  }

  const DistanceRows<T>& rows_;
  const int64_t height_;
  Buffer<T> own_distances_, weights_;
  T* distances_;
  Buffer<WeightTile<T>> tiles_;
  Buffer<T> own_;
  int64_t begin_ = 0, end_ = 0, first_used_ = 0;  // begin_ starts the tile of first_used_
};

}  // namespace fastmine
