// The caller's rows as points u = s·x, where s normalises the row or is 1.
//
// Everything here is in double precision and by direct differences. It is the truth that the
// fast, approximate paths are checked against and fall back on.
#pragma once

#include "relations.h"

namespace fastmine {

constexpr int kDoubles = kLanes<double>;

template <class T>
struct Point {
  const T* x;
  double scale;

  FASTMINE_INLINE Vec<double> at(int64_t start, int64_t count) const {
    return load_as_double(x + start, count) * scale;
  }
};

// Σ a·b over a row, where terms(start, count) gives a vector of each.
template <class Terms>
FASTMINE_INLINE double sum_products(int64_t width, Terms terms) {
  Vec<double> sum{}, other{};  // two chains, to hide the latency of an addition
  each_vector<kDoubles>(width, [&](int64_t start, int64_t count) {
    const auto [a, b] = terms(start, count);
    sum = std::exchange(other, fma(a, b, sum));
  });
  return lane_sum(sum + other);
}

template <class Term>
FASTMINE_INLINE double sum_squares(int64_t width, Term term) {
  return sum_products(width, [&](int64_t start, int64_t count) {
    const Vec<double> value = term(start, count);
    return std::pair(value, value);
  });
}

template <class T>
class Points : public Relations {
 public:
  Points(const Batch& batch, const Team& whole_team)
      : Relations(batch),
        width(batch.width),
        metric(batch.metric),
        normalize(batch.normalize),
        team(whole_team.sized_for(work_of(batch))),
        rows_(static_cast<const T*>(batch.rows)),
        refs_(alone ? rows_ : static_cast<const T*>(batch.refs)),
        points_(slot_count),
        centre_(round_up(width, kDoubles), 0.0) {
    if (metric != Metric::kDot) find_centre();
    measure();
  }

  Point<T> operator[](int64_t slot) const { return points_[slot]; }

  // A vector of u − centre, for the point in a slot.
  FASTMINE_INLINE Vec<double> centred(Point<T> point, int64_t start, int64_t count) const {
    return point.at(start, count) - load(centre_ + start);
  }

  double distance(int64_t slot, int64_t other) const {
    const Point<T> a = points_[slot], b = points_[other];
    if (metric == Metric::kDot) {
      return -sum_products(width,
                           [&](int64_t i, int64_t n) { return std::pair(a.at(i, n), b.at(i, n)); });
    }
    return distance_from_squared(
        sum_squares(width, [&](int64_t i, int64_t n) { return a.at(i, n) - b.at(i, n); }), metric);
  }

  // Adds weight·∂d(slot, other)/∂u_slot to a padded row, given slope = weight·distance_slope(d).
  template <class Sum>
  FASTMINE_INLINE void add_pull(Sum* sums, int64_t slot, int64_t other, double slope) const {
    const Point<T> a = {points_[slot].x, metric == Metric::kDot ? 0 : points_[slot].scale};
    const Point<T> b = points_[other];
    each_vector<kDoubles>(width, [&](int64_t i, int64_t n) {
      const Vec<double> before = load_as_double(sums + i);
      store(sums + i, narrow<Sum>(fma(a.at(i, n) - b.at(i, n), splat(slope), before)));
    });
  }

  // How many rows make a task of a pass over them, and the team for such a pass.
  int64_t rows_per_task() const { return std::clamp<int64_t>(4096 / width, 8, 128); }
  Team row_team(int64_t rows) const { return team.sized_for(16.0 * rows * (width + 32)); }
  Team pair_team(int64_t anchors) const {
    return team.sized_for(double(anchors) * ref_count * (width + 16));
  }

  const int64_t width;
  const Metric metric;
  const bool normalize;
  const Team team;
  bool finite = true;
  double spread = 0;
  double largest_square = 0;  // of |u − centre|, over the finite rows

 private:
  // A call makes several passes, and moves its rows between cores in each, so a small one is best
  // left to one thread throughout.
  static double work_of(const Batch& batch) {
    const double rows = batch.row_count + (batch.refs ? batch.ref_count : 0) + batch.listed_count;
    return (double(batch.row_count) * batch.ref_count / 40 + 6 * rows) * (batch.width + 32);
  }

  Point<T> make_point(const T* x) const {
    if (!normalize) return {x, 1};
    const double square =
        sum_squares(width, [&](int64_t i, int64_t n) { return load_as_double(x + i, n); });
    return {x, std::isfinite(square) ? unit_scale(square) : NAN};
  }

  // Centring changes no distance, but keeps |u|² + |v|² − 2u·v from cancelling. A median of a few
  // rows ignores outliers, and is a value of the data, so that rows of integers stay exact.
  void find_centre() {
    constexpr int kMost = 27;
    const int samples = ref_count >= 8 * kMost ? kMost : ref_count >= 32 ? 9 : 3;
    Point<T> sample[kMost];
    for (int s = 0; s < samples; ++s) {
      sample[s] = make_point(refs_ + (2 * s + 1) * ref_count / (2 * samples) * width);
    }
    each_vector<kDoubles>(width, [&](int64_t start, int64_t count) {
      Vec<double> values[kMost];
      for (int s = 0; s < samples; ++s) values[s] = sample[s].at(start, count);
      for (int third = samples / 3; third > 0; third /= 3) {
        for (int s = 0; s < third; ++s) {
          const Vec<double> a = values[s], b = values[s + third], c = values[s + 2 * third];
          values[s] = vmax(vmin(a, b), vmin(vmax(a, b), c));
        }
      }
      store(centre_ + start, values[0] - values[0] == 0 ? values[0] : Vec<double>{});
    });
  }

  void measure() {
    struct Part {
      double largest = 0, anchor_squares = 0;
      bool finite = true;
    };
    const int64_t step = std::max(rows_per_task(), ceil_div(slot_count, 256));
    const int64_t tasks = ceil_div(slot_count, step), padded = round_up(width, kDoubles);
    Buffer<Part> parts(tasks);
    Buffer<double> anchor_sums(tasks * padded);
    row_team(slot_count).run_ranges(slot_count, step, [&](int64_t begin, int64_t end, int) {
      Part part;
      double* sums = anchor_sums + begin / step * padded;
      std::fill_n(sums, padded, 0.0);
      for (int64_t slot = begin; slot < end; ++slot) {
        if (!holds_row(slot)) continue;
        points_[slot] = make_point((slot < ref_count ? refs_ : rows_) + row_of[slot] * width);
      }
      for (int64_t slot = begin; slot < end; ++slot) {
        if (!holds_row(slot)) continue;
        const Point<T> point = points_[slot];
        const bool is_anchor = slot >= first_anchor;
        const double square = sum_squares(width, [&](int64_t i, int64_t n) {
          const Vec<double> z = centred(point, i, n);
          if (is_anchor) store(sums + i, load(sums + i) + z);
          return z;
        });
        if (is_anchor) part.anchor_squares += square;
        part.finite &= std::isfinite(4 * square);  // or a distance could overflow
        if (std::isfinite(square)) part.largest = std::max(part.largest, square);
      }
      parts[begin / step] = part;
    });

    double squares = 0;
    for (int64_t task = 0; task < tasks; ++task) {
      finite &= parts[task].finite;
      largest_square = std::max(largest_square, parts[task].largest);
      squares += parts[task].anchor_squares;
    }
    const double mean_square = sum_squares(padded, [&](int64_t i, int64_t) {
      Vec<double> sum{};
      for (int64_t task = 0; task < tasks; ++task) sum += load(anchor_sums + task * padded + i);
      return sum / double(anchor_count);
    });
    spread = finite ? std::sqrt(std::max(0.0, squares / anchor_count - mean_square)) : NAN;
  }

  const T *rows_, *refs_;
  Buffer<Point<T>> points_;
  Buffer<double> centre_;
};

}  // namespace fastmine
