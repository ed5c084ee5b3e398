// A batch's points, by slot, with their centre and the exact distances between them and their
// gradients.
#pragma once

#include "cpu/core/calls.h"
#include "cpu/core/survey.h"
#include "cpu/core/widen.h"

namespace fastmine {

// A distance, and whether it took doubles to get it right.
struct Separation {
  double distance;
  bool close;
};

// A call makes several passes, and moves its rows between cores in each, so a small one is best
// left to one thread throughout.
inline double work_of(const Batch& batch) {
  const double rows = batch.row_count + (batch.refs ? batch.ref_count : 0) + batch.listed_count;
  return (double(batch.row_count) * batch.ref_count / 40 + 6 * rows) * (batch.width + 32);
}

template <class T>
class Points : public Relations {
 public:
  Points(const Batch& batch, const ThreadPool& whole_pool)
      : Relations(batch),
        width(batch.width),
        metric(batch.metric),
        normalize(batch.normalize),
        pool(whole_pool.sized_for(work_of(batch))),
        rows_(batch.rows, batch.storage, anchor_count * width, pool),
        refs_(batch.refs, batch.storage, alone ? 0 : ref_count * width, pool),
        points_(slot_count),
        centre_(round_up(width, kLanes<T>), 0.0),
        rounded_centre_(round_up(width, kLanes<T>), T(0)) {
    if (metric != Metric::kDot) find_centre();
    if (sizeof(T) == 4) in_floats = measure<T>(true);
    if (in_floats) {
      std::copy_n(rounded_centre_.data(), width, centre_.data());  // one centre for both types
    } else {
      measure<double>(sizeof(T) == 8);
    }
    for (int64_t slot = 0; normalize && slot < slot_count; ++slot)
      has_zero_rows |= holds_row(slot) && is_zero_row(slot);
  }

  Point<T> operator[](int64_t slot) const { return points_[slot]; }

  // A normalised zero row pulls the others only along themselves, which the normalisation undoes.
  // In floats that would leave its rounding behind, so its pairs are kept out of gradients.
  bool is_zero_row(int64_t slot) const { return points_[slot].scale == 0; }

  // A vector of u − centre.
  template <class W = double>
  FASTMINE_INLINE Vec<W> centred(Point<T> point, int64_t start, int64_t count) const {
    if constexpr (sizeof(W) == 8) return point.at(start, count) - load(centre_ + start);
    if constexpr (sizeof(W) == 4)
      return point.template at<W>(start, count) - load(rounded_centre_ + start);
  }

  // The same in T, but accurate relative to itself: the scale goes in as two parts, and no product
  // is rounded before the centre is taken off. Unit rows need a true fused multiply-add for that.
  bool centres_exactly() const { return in_floats && (kFusesMultiplyAdd || !normalize); }
  FASTMINE_INLINE Vec<T> centred_exactly(Point<T> point, int64_t start, int64_t count) const {
    const T high = point.scale, low = point.scale - high;
    const Vec<T> x = load_first(point.x + start, count);
    return fma(x, splat(low), fma(x, splat(high), -load(rounded_centre_ + start)));
  }

  // The distance in floats where they will do. Unlike `distance`, it may round a tie either way.
  FASTMINE_INLINE Separation separation(int64_t slot, int64_t other) const {
    if (in_floats && metric != Metric::kDot) {
      const double square = squared_distance<T>(points_[slot], points_[other], width);
      if (square > least_float_square(normalize))
        return {distance_from_squared(square, metric), false};
    }
    return {distance(slot, other), true};
  }

  // The same for a pair that is known to be close, which floats can still measure in raw rows.
  double close_distance(int64_t slot, int64_t other) const {
    return normalize ? distance(slot, other) : separation(slot, other).distance;
  }

  double distance(int64_t slot, int64_t other) const {
    const Point<T> a = points_[slot], b = points_[other];
    if (metric == Metric::kDot) return -dot_product(a, b, width);
    const double square = squared_distance<double>(a, b, width);
    return distance_from_squared(with_exact_right_angle(square, metric), metric);
  }

  // Adds weight·∂d(slot, other)/∂u_slot to a padded row, given slope = weight·distance_slope(d).
  // Only a pair that is not `close` may be taken in floats.
  template <class Sum>
  FASTMINE_INLINE void add_gradient(Sum* sums, int64_t slot, int64_t other, double slope,
                                    bool close = true) const {
    if (is_zero_row(other)) return;
    const Point<T> a = {points_[slot].x, metric == Metric::kDot ? 0 : points_[slot].scale};
    const Point<T> b = points_[other];
    auto add_in = [&]<class W>(W weight) FASTMINE_INLINE_LAMBDA {
      each_vector<kLanes<W>>(width, [&](int64_t i, int64_t n) {
        const Vec<W> difference = a.template at<W>(i, n) - b.template at<W>(i, n);
        store(sums + i, narrow<Sum>(fma(difference, splat(weight), load_as<W>(sums + i))));
      });
    };
    const double size = std::fabs(slope);
    close || !in_floats || size < 1e-30 || size > 1e30 ? add_in(slope) : add_in(Sum(slope));
  }

  // How many rows make a task of a pass over them, and the pool for such a pass.
  int64_t rows_per_task() const { return std::clamp<int64_t>(4096 / width, 8, 128); }
  ThreadPool row_pool(int64_t rows) const { return pool.sized_for(16.0 * rows * (width + 32)); }
  ThreadPool pair_pool(int64_t anchors) const {
    return pool.sized_for(double(anchors) * ref_count * (width + 16));
  }

  const int64_t width;
  const Metric metric;
  const bool normalize;
  const ThreadPool pool;
  bool finite = true;
  bool in_floats = false;   // whether floats serve for all but close pairs
  bool fits_float = false;  // whether the rows' lengths and distances are well within its range
  bool has_zero_rows = false;
  double spread = 0;
  double largest_square = 0;  // of |u − centre|, over the finite rows

 private:
  Point<T> make_point(const T* x) const { return Point<T>::of(x, width, normalize); }

  // Centring changes no distance, but keeps |u|² + |v|² − 2u·v from cancelling. A median of a few
  // rows ignores outliers, and is a value of the data, so that rows of integers stay exact.
  void find_centre() {
    constexpr int kMost = 27;
    const int samples = ref_count >= 8 * kMost ? kMost : ref_count >= 32 ? 9 : 3;
    Point<T> sample[kMost];
    for (int s = 0; s < samples; ++s) {
      sample[s] = make_point(references() + (2 * s + 1) * ref_count / (2 * samples) * width);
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
      const Vec<double> median = values[0] - values[0] == 0 ? values[0] : Vec<double>{};
      store(centre_ + start, median);
      store(rounded_centre_ + start, narrow<T>(median));
    });
  }

  // One pass, in W, that makes the points if `fresh`, and sets `finite`, `spread` and
  // `largest_square`. Returns whether floats can tell the points apart.
  template <class W>
  bool measure(bool fresh) {
    const ThreadPool workers = row_pool(slot_count);
    const Survey all =
        survey_rows<W>(*this, width, rows_per_task(), workers, [&](int64_t slot, auto add) {
          const T* row = (slot < ref_count ? references() : rows_.data) + row_of[slot] * width;
          // Reading a fresh point back would wait for its store, in Clang's code.
          const Point<T> point = fresh ? make_point(row) : points_[slot];
          points_[slot] = point;
          return RowSize{add([&](int64_t i, int64_t n) { return centred<W>(point, i, n); }),
                         point.scale_fits_float()};
        });
    finite = all.finite, spread = all.spread();
    largest_square = std::max(all.largest[0], all.largest[1]);
    fits_float = finite && all.fits && 4 * largest_square < kMostFloatSquare;
    // Separate anchors may lie close together, far from the references' centre, and then their
    // variance cancels.
    return fits_float &&
           16 * all.variance > std::max<double>(all.mean_square, least_float_square(normalize));
  }

  const T* references() const { return alone ? rows_.data : refs_.data; }

  const Widened<T> rows_, refs_;
  Buffer<Point<T>> points_;
  Buffer<double> centre_;
  Buffer<T> rounded_centre_;
};

// Calls kernel(points) in the working type.
template <class Kernel>
void with_points(const Batch& batch, const ThreadPool& pool, Kernel kernel) {
  with_type(batch, [&]<class T>(T) { kernel(Points<T>(batch, pool)); });
}

}  // namespace fastmine
