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
    const bool is_anchor = slot >= points.first_anchor;
    const int64_t row = points.row_of[slot];
    T* out = (is_anchor ? rows : refs) + row * points.width;
    const Point<T> point = points[slot];
    const double along =
        !points.normalize ? 0 : sum_products(points.width, [&](int64_t i, int64_t n) {
          return std::pair(point.at(i, n), load_as_double(sums + i));
        });
    const double square = sum_squares(points.width, [&](int64_t i, int64_t n) {
      const Vec<double> gradient = through_normalization(load_as_double(sums + i), point.at(i, n),
                                                         along, point.scale * factor);
      store_first(out + i, narrow<T>(gradient), n);
      return gradient;
    });
    if (is_anchor && norms) norms[row] = std::sqrt(square);
  }
};

// A term slope·d(first, second) of the loss, with distance_slope already in the slope.
struct Edge {
  int32_t first, second;
  double slope;
};

}  // namespace fastmine
