// A tile of weights, and its share in the gradient of Σ wᵢⱼ·d(i, j).
//
// With the coefficients cᵢⱼ = wᵢⱼ·distance_slope, row i gains Σⱼ cᵢⱼ(zᵢ − zⱼ), and column j the
// opposite. A tile with many weights is a matrix product, one with few goes pair by pair, and close
// pairs, for which zᵢ − zⱼ has cancelled, use exact differences.
#pragma once

#include <bit>

#include "cpu/core/prefetcher.h"
#include "cpu/core/weighted_rows.h"
#include "distance_rows.h"

namespace fastmine {

// Turns one row of a tile's weights into coefficients. Close pairs keep their weights, and the
// result has a bit for each of them.
template <class T>
FASTMINE_INLINE uint64_t to_coefficients(const DistanceRows<T>& rows, int64_t slot, int64_t column,
                                         const T* distances, const T* weights, T* out) {
  using V = Vec<T>;
  const Metric metric = rows.points.metric;
  // Unless d is rooted, its slope is a constant, and 2·d ÷ slope is the squared distance.
  const T slope = distance_slope(T(1), metric), to_square = 2 / slope;
  const T own_square = metric == Metric::kDot ? NAN : rows.squares[slot];  // no product is close
  const T* squares = rows.squares + column;
  uint64_t close = 0;
  auto convert = [&](bool rooted) FASTMINE_INLINE_LAMBDA {
    FASTMINE_UNROLL for (int i = 0; i < kTileColumns; i += kLanes<T>) {
      const V w = load(weights + i), d = load(distances + i), both = load(squares + i) + own_square;
      const Mask<T> is_close = d * (rooted ? d : splat(to_square)) < both * rows.kClose;
      V c = rooted ? (d == 0 ? V{} : w / d) : w * slope;
      if (const uint32_t lanes = bits(is_close)) [[unlikely]] {
        close |= uint64_t{lanes} << i;
        c = is_close ? w : c;
      }
      store(out + i, c);
    }
  };
  metric == Metric::kEuclidean ? convert(true) : convert(false);
  return close;
}

// Up to kBlockRows consecutive slots, against kTileColumns references.
template <class T>
class WeightTile {
 public:
  struct Place {
    int64_t first, count, column;
    T* values;         // the weights, or already the coefficients
    T* close_weights;  // room for those of the close pairs
    int64_t stride;    // of both
  };

  // For each row r that is not all zeros, convert(r) leaves coefficients and names the close pairs.
  template <class Convert>
  FASTMINE_INLINE WeightTile(const DistanceRows<T>& rows, const Place& place, Convert convert)
      : rows_(rows), at_(place) {
    if (rows.points.has_zero_rows) drop_zero_rows();
    V column_sums[kVectors] = {};
    int64_t ordinary_count = 0;
    uint64_t any_close = 0;
    for (int64_t r = 0; r < place.count; ++r) {
      T* c = place.values + r * place.stride;
      uint64_t weighted = 0;
      FASTMINE_UNROLL for (int i = 0; i < kTileColumns; i += kLanes<T>) {
        weighted |= uint64_t{bits(load(c + i) != 0)} << i;
      }
      ordinary_[r] = close_[r] = row_sums_[r] = 0;
      if (!weighted) continue;
      any_close |= close_[r] = convert(r) & weighted;
      ordinary_count += std::popcount(ordinary_[r] = weighted & ~close_[r]);
      each_bit(close_[r], [&](int bit) {
        place.close_weights[r * place.stride + bit] = std::exchange(c[bit], 0);
      });
      V row_sum{};
      FASTMINE_UNROLL for (int v = 0; v < kVectors; ++v) {
        row_sum += load(c + v * kLanes<T>), column_sums[v] += load(c + v * kLanes<T>);
      }
      row_sums_[r] = lane_sum(row_sum);
    }
    for (int v = 0; v < kVectors; ++v) store(column_sums_ + v * kLanes<T>, column_sums[v]);
    dense_ = ordinary_count * kSingleCost > place.count * columns();
    any_singles_ = any_close || (ordinary_count && !dense_);
  }

  bool is_dense() const { return dense_; }

  // `sums` has a padded row for each of the tile's rows, or for each of its columns. Meanwhile,
  // `next` fetches what the next tile will need.
  void add_row_gradients(T* sums, Prefetcher<T>&& next) const {
    if (dense_) add_product(sums, row_side(), row_sums_, column_side(), next);
    each_single_pair([&](int64_t r, int64_t j, auto add) {
      next.step();
      add(sums + r * rows_.stride, at_.first + r, at_.column + j);
    });
  }
  void add_column_gradients(T* sums, Prefetcher<T>&& next) const {
    if (dense_) add_product(sums, column_side(), column_sums_, row_side(), next);
    each_single_pair([&](int64_t r, int64_t j, auto add) {
      add(sums + j * rows_.stride, at_.column + j, at_.first + r);
    });
  }

 private:
  using V = Vec<T>;
  static constexpr int kVectors = kTileColumns / kLanes<T>;
  // A pair taken singly costs about as much as this many in a matrix product.
  static constexpr int kSingleCost = 5;

  // The tile's rows, or its columns: their slots, and how far apart their coefficients lie.
  struct Side {
    int64_t first, count, step;
  };

  Side row_side() const { return {at_.first, at_.count, at_.stride}; }
  Side column_side() const { return {at_.column, columns(), 1}; }
  int64_t columns() const { return std::min(kTileColumns, rows_.points.ref_count - at_.column); }

  void drop_zero_rows() const {
    for (int64_t r = 0; r < at_.count; ++r) {
      if (rows_.points.is_zero_row(at_.first + r))
        std::fill_n(at_.values + r * at_.stride, kTileColumns, T(0));
    }
    for (int64_t j = 0; j < columns(); ++j) {
      if (!rows_.points.is_zero_row(at_.column + j)) continue;
      for (int64_t r = 0; r < at_.count; ++r) at_.values[r * at_.stride + j] = 0;
    }
  }

  // Calls body(r, j, add) for each pair that no matrix product covers; add(sums, slot, other)
  // adds that pair's gradient for either of its two slots.
  template <class Body>
  void each_single_pair(Body body) const {
    const Points<T>& points = rows_.points;
    const T keep = points.metric != Metric::kDot;
    const int64_t width = rows_.padded_width;
    for (int64_t r = 0; any_singles_ && r < at_.count; ++r) {
      each_bit(dense_ ? 0 : ordinary_[r], [&](int j) {
        const V c = splat(at_.values[r * at_.stride + j]);
        body(r, j, [&](T* sums, int64_t slot, int64_t other) {
          const T *a = rows_.centred(slot), *b = rows_.centred(other);
          for (int64_t i = 0; i < width; i += kLanes<T>) {
            store(sums + i, fma(c, fma(splat(keep), load(a + i), -load(b + i)), load(sums + i)));
          }
        });
      });
      each_bit(close_[r], [&](int j) {
        const bool rooted = points.metric == Metric::kEuclidean;
        const double d = rooted ? points.close_distance(at_.first + r, at_.column + j) : 0;
        const double slope =
            at_.close_weights[r * at_.stride + j] * distance_slope(d, points.metric);
        if (slope == 0) return;
        body(r, j, [&](T* sums, int64_t slot, int64_t other) {
          points.add_gradient(sums, slot, other, slope, points.normalize);
        });
      });
    }
  }

  // out[t] += sums[t]·z[target t] − Σₖ c[target t, source k]·z[source k]
  void add_product(T* out, Side targets, const T* sums, Side sources, Prefetcher<T>& next) const {
    const T keep = rows_.points.metric != Metric::kDot;
    const int64_t stride = rows_.stride;
    const T* z = rows_.centred(targets.first);
    each_weighted_sum<T>(
        {at_.values, targets.count, targets.step, sources.count, sources.step},
        {rows_.centred(sources.first), stride}, rows_.padded_width,
        [&](auto...) FASTMINE_INLINE_LAMBDA { next.step(); },
        [=](int64_t t, int64_t i, V product) FASTMINE_INLINE_LAMBDA {
          const int64_t at = t * stride + i;
          store(out + at, load(out + at) + fma(splat(keep * sums[t]), load(z + at), -product));
        });
  }

  const DistanceRows<T>& rows_;
  const Place at_;
  T row_sums_[kBlockRows], column_sums_[kTileColumns];
  uint64_t ordinary_[kBlockRows], close_[kBlockRows];  // the columns with a weight, by kind
  bool dense_, any_singles_;
};

}  // namespace fastmine
