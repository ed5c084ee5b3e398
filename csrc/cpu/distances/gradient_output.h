// Writes gradients for the caller: back through the normalisation, scaled, and with their norms.
#pragma once

#include "points.h"

namespace fastmine {

template <class T>
struct GradientOutput {
  T* rows;  // null if no gradient is wanted
  T* refs;
  T* norms;

  // The slots that want a gradient start here.
  int64_t first_slot(const Relations& relations) const { return refs ? 0 : relations.first_anchor; }

  // `sums` is ∂L/∂u for the slot, padded with zeros.
  template <class Sum>
  void write(const Points<T>& points, int64_t slot, const Sum* sums, double factor) const {
    if (sizeof(Sum) == 4 && points.in_floats && write_in<Sum>(points, slot, sums, factor)) return;
    write_in<double>(points, slot, sums, factor);
  }

  // Slots are not in the caller's order, so the processor cannot foresee the rows that `write`
  // uses.
  FASTMINE_INLINE void prefetch(const Points<T>& points, int64_t slot) const {
    prefetch_all(points[slot].x, points.width), prefetch_all(row_of(points, slot), points.width);
  }

  void write_zeros(const Points<T>& points, int64_t slot) const {
    std::fill_n(row_of(points, slot), points.width, T(0));
    set_norm(points, slot, 0);
  }

 private:
  T* row_of(const Points<T>& points, int64_t slot) const {
    return (slot >= points.first_anchor ? rows : refs) + points.row_of[slot] * points.width;
  }

  void set_norm(const Points<T>& points, int64_t slot, double norm) const {
    if (norms && slot >= points.first_anchor) norms[points.row_of[slot]] = norm;
  }

  // Returns false if the result cancelled, or its square left float's range.
  template <class W, class Sum>
  FASTMINE_INLINE bool write_in(const Points<T>& points, int64_t slot, const Sum* sums,
                                double factor) const {
    T* out = row_of(points, slot);
    const Point<T> point = points[slot];
    const W scale = point.scale * factor;
    const W along =
        !points.normalize ? 0 : sum_products<W>(points.width, [&](int64_t i, int64_t n) {
          return std::pair(point.template at<W>(i, n), load_as<W>(sums + i));
        });
    const double square = sum_squares<W>(points.width, [&](int64_t i, int64_t n) {
      const Vec<W> gradient =
          through_normalization(load_as<W>(sums + i), point.template at<W>(i, n), along, scale);
      store_first(out + i, narrow<T>(gradient), n);
      return gradient;
    });
    set_norm(points, slot, std::sqrt(square));
    const double removed = double(along) * scale;
    return square > std::max<double>(kLeastFloatSquare, removed * removed / 256) &&
           square < kMostFloatSquare;
  }
};

// A term slope·d(first, second) of the loss, with distance_slope already in the slope.
struct Edge {
  int32_t first, second;
  double slope;
  bool close = true;
};

}  // namespace fastmine
