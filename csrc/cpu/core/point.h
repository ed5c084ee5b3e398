// One of the caller's rows as a point u = s·x, where s normalises the row or is 1.
//
// Arithmetic on points is by direct differences, in a type W. Doubles are the truth that every
// other path is checked against and falls back on. Floats are several times faster, and as good as
// long as two points are not close and no square leaves float's range.
#pragma once

#include <algorithm>
#include <utility>

#include "batch.h"
#include "simd.h"

namespace fastmine {

constexpr int kDoubles = kLanes<double>;
// The most by which one rounding changes a number, relative to it.
template <class T>
constexpr double kRoundoff = std::numeric_limits<T>::epsilon() / 2;
// A chain of this many additions keeps float's rounding error near 1e-6.
constexpr int64_t kChain = 64;

// Adds up any number of chains' sums with no further loss, by Kahan's method.
template <class V>
FASTMINE_INLINE void add_compensated(V& total, V& excess, V term) {
  const V corrected = term - excess, sum = total + corrected;
  excess = (sum - total) - corrected;
  total = sum;
}

// Σ a·b over a row, where terms(start, count) gives a vector of each.
template <class W = double, class Terms>
FASTMINE_INLINE W sum_products(int64_t width, Terms terms) {
  auto sum_part = [&](int64_t first, int64_t length) FASTMINE_INLINE_LAMBDA {
    Vec<W> sum{}, other{};  // two chains, to hide the latency of an addition
    each_vector<kLanes<W>>(length, [&](int64_t start, int64_t count) FASTMINE_INLINE_LAMBDA {
      const auto [a, b] = terms(first + start, count);
      sum = std::exchange(other, fma(a, b, sum));
    });
    return lane_sum(sum + other);
  };
  constexpr int64_t kPart = 2 * kChain * kLanes<W>;
  if (sizeof(W) == 8 || width <= kPart) [[likely]]
    return sum_part(0, width);
  double total = 0;
  for (int64_t first = 0; first < width; first += kPart) {
    total += sum_part(first, std::min(kPart, width - first));
  }
  return total;
}

template <class W = double, class Term>
FASTMINE_INLINE W sum_squares(int64_t width, Term term) {
  return sum_products<W>(width, [&](int64_t start, int64_t count) FASTMINE_INLINE_LAMBDA {
    const Vec<W> value = term(start, count);
    return std::pair(value, value);
  });
}

template <class T>
FASTMINE_INLINE void add_row(T* to, const T* from, int64_t padded_width) {
  for (int64_t i = 0; i < padded_width; i += kLanes<T>)
    store(to + i, load(to + i) + load(from + i));
}

template <class T>
FASTMINE_INLINE double squared_length(const T* x, int64_t width) {
  return sum_squares(width, [&](int64_t i, int64_t n) { return load_as<double>(x + i, n); });
}

template <class T>
struct Point {
  const T* x;
  double scale;

  static FASTMINE_INLINE Point of(const T* x, int64_t width, bool normalize) {
    if (!normalize) return {x, 1};
    const double square = squared_length(x, width);
    return {x, std::isfinite(square) ? unit_scale(square) : NAN};
  }

  template <class W = double>
  FASTMINE_INLINE Vec<W> at(int64_t start, int64_t count) const {
    return load_as<W>(x + start, count) * W(scale);
  }

  bool scale_fits_float() const { return scale < 1e20 && (scale > 1e-20 || scale == 0); }
};

template <class T>
FASTMINE_INLINE Point<T> point_of_row(const Batch& batch, const T* rows, int64_t row) {
  return Point<T>::of(rows + row * batch.width, batch.width, batch.normalize);
}

template <class W, class T>
FASTMINE_INLINE double squared_distance(Point<T> a, Point<T> b, int64_t width) {
  return sum_squares<W>(width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
    return a.template at<W>(i, n) - b.template at<W>(i, n);
  });
}

template <class T>
FASTMINE_INLINE double dot_product(Point<T> a, Point<T> b, int64_t width) {
  return sum_products(width,
                      [&](int64_t i, int64_t n) { return std::pair(a.at(i, n), b.at(i, n)); });
}

// Rows at right angles are common among sparse ones, and must tie. So a cosine distance that is
// this close to 1 is 1.
template <class T>
constexpr T kRightAngleSlack = T(16 * kRoundoff<T>);

inline double with_exact_right_angle(double square, Metric metric) {
  const bool is_right = std::fabs(square / 2 - 1) <= kRightAngleSlack<double>;
  return metric == Metric::kCosine && is_right ? 2 : square;
}

// The cosine distance, from the squared one.
template <class V>
FASTMINE_INLINE V cosine_distances(V squares) {
  using T = Element<V>;
  const V d = squares * T(0.5), gap = d - 1;
  return vmax(gap, -gap) <= kRightAngleSlack<T> ? splat(T(1)) : d;
}

// Outside these, squares are too near the ends of float's range to be worked with.
constexpr float kLeastFloatSquare = 1e-24f, kMostFloatSquare = 1e28f;

// Floats get a squared distance above this right to 4e-6. A difference of raw rows is rounded once,
// but unit rows are each rounded by 6e-8 of their length first.
constexpr float least_float_square(bool normalize) {
  return normalize ? 1.0f / 256 : kLeastFloatSquare;
}

// Whether floats may have put two distances in the wrong order, or parted a tie.
inline bool nearly_equal(double a, double b) { return std::fabs(a - b) <= 1e-5 * std::fabs(a); }

}  // namespace fastmine
