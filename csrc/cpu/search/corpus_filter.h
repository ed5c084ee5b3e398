// Rules out pairs of a query and a reference by 16-bit products, with no pass over the references
// beforehand.
//
// With m the queries' mean, z = u − m and w = v − m, both measures have the form a + b − z·w:
//   ½|u − v|² = ½|z|² + ½|w|² − z·w,    −u·v = −u·m − m·w − z·w.
// Each row is rounded on a grid of its own, z ≈ s·q and w ≈ t·r, so a long row costs the others no
// precision. Rounding moves it by at most c·s or c·t, with c about ½√D. That moves a distance by at
// most c·(s + t), and z·w by at most 2·kRadius·c·s·t. Either way a pair is surely too far if
//   b − t·(s·(q·r) + slack) > level,
// where the slack and the level depend only on the query and on the key to be beaten.
#pragma once

#include "quantized.h"
#include "stored_rows.h"

namespace fastmine {

class CorpusFilter {
 public:
  // A row on its grid. A step of NaN marks one that the filter cannot judge, and never rules out.
  struct Rounded {
    float step;
    double term;   // a or b
    double error;  // what floats may make of that term
  };

  // One side of the test above, for each query.
  struct Bounds {
    explicit Bounds(int64_t count, float level)
        : slacks(round_up(count, kFilterPanel), 0), levels(round_up(count, kFilterPanel), level) {}
    Buffer<float> slacks, levels;
  };

  explicit CorpusFilter(const QueryBlock& queries)
      : stride(round_up(ceil_div(queries.batch.width, 2), kInts)),
        padded_width(round_up(queries.batch.width, kLanes<float>)),
        dot_(queries.batch.metric == Metric::kDot),
        width_(queries.batch.width),
        pairs_(ceil_div(width_, 2)),
        moved_(0.505 * std::sqrt(double(width_)) + 0.02),
        centre_(padded_width, 0.0),
        queries_(queries.count),
        steps_(round_up(queries.count, kFilterPanel), 0),
        panels_(round_up(queries.count, kFilterPanel) * pairs_) {
    for (int64_t q = 0; q < queries.count; ++q)
      add_row(centre_.data(), queries[q], round_up(width_, kDoubles));
    for (int64_t i = 0; i < width_; ++i) centre_[i] /= queries.count;
    centre_square_ = sum_squares(width_, [&](int64_t i, int64_t) { return load(centre_ + i); });

    Buffer<float> scratch(padded_width, 0);
    Buffer<int32_t> rows(kFilterPanel * stride);
    each_vector<kFilterPanel>(queries.count, [&](int64_t first, int64_t count) {
      for (int64_t q = first; q < first + count; ++q) {
        const Centred sums = centre(Point<double>{queries[q], 1}, scratch);
        Rounded& own = queries_[q] =
            round(sums, queries.has_no_direction(q), scratch, rows + (q - first) * stride);
        // A query's term also holds m·m, and goes into a level while it is still a double.
        if (dot_) {
          own.term -= centre_square_;
          own.error = (width_ + 8) * 1e-15 * (centre_square_ + own.error / kFloatError);
        }
        steps_[q] = own.step;
      }
      transpose_to_panel<kFilterPanel>(rows.data(), stride, count, pairs_,
                                       panels_ + first * pairs_);
    });
  }

  // Rounding takes two steps, so that the sums and roots of several rows can overlap in time.
  struct Centred {
    double square, along;  // |w|² and m·w
  };

  // Writes w among `padded_width` floats, which were 0 at first.
  template <class T>
  FASTMINE_INLINE Centred centre(Point<T> point, float* to) const {
    const double* centre = centre_;
    Vec<double> along{};
    const double square = sum_squares(width_, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
      prefetch(point.x + i, 8192 / sizeof(T));
      const Vec<double> m = load(centre + i), w = point.at(i, n) - m;
      store(to + i, narrow<float>(w));
      along = fma(m, w, along);
      return w;
    });
    return {square, lane_sum(along)};
  }

  FASTMINE_INLINE Rounded round(Centred sums, bool no_direction, const float* w,
                                int32_t* to) const {
    if (no_direction || !(sums.square < kMostSquare && centre_square_ < kMostSquare)) {
      std::fill_n(to, stride, 0);
      return {NAN, 0, 0};
    }
    const float length = std::sqrt(float(std::max(sums.square, kLeastSquare)));
    const float step = length * float(1 / kRadius), scale = float(kRadius) / length;
    constexpr float kRounder = 1.5 / std::numeric_limits<float>::epsilon();
    Ints squares{};
    for (int64_t i = 0, n = padded_width; i < n; i += kLanes<float>) {
      const Ints whole = narrow<int32_t>((load(w + i) * scale + kRounder) - kRounder);
      store_shorts(to + i / 2, whole);
      squares += whole * whole;
    }
    if (dot_) return {step, -sums.along, kFloatError * length * std::sqrt(centre_square_)};
    const double half_square = 0.5 * step * step * lane_sum(squares), moved = moved_ * step;
    return {step, half_square, kFloatError * half_square + moved * moved / 2};
  }

  // From now on, `far` rules out a query's references whose keys are surely above `key`.
  void set_farthest(Bounds& far, int64_t query, double key) const {
    set(far, query, dot_ ? key : std::sqrt(key), 1);
  }

  // `near` rules out those that are surely below a Euclidean distance, or a value of −u·v.
  void set_nearest(Bounds& near, int64_t query, double least) const {
    if (dot_ || least > moved_ * queries_[query].step) set(near, query, least, -1);
  }

  // q·r for a tile's references, and the panel of queries that starts at `first`.
  template <int Vectors>
  __attribute__((noinline)) void multiply(const int32_t* const* rows, int64_t first,
                                          FilterTile& tile) const {
    PairSums sums[kTileRows][Vectors];
    accumulate_tile(sums, rows, 1, panels_ + first * pairs_, kFilterPanel, 0, pairs_,
                    [](PairSums sum, Ints a, Ints b) { return add_pair_products(sum, a, b); });
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][v] = total(sums[r][v]);
    }
  }

  // A bit for each query of a panel for which a reference is ruled out, as too far or too near.
  template <int Vectors, bool Far>
  FASTMINE_INLINE uint64_t ruled_out(const Bounds& bounds, int64_t first, const Rounded& ref,
                                     const Ints* products) const {
    const Vec<float> term = splat<float>(Far ? ref.term - ref.error : ref.term + ref.error);
    uint64_t found = 0;
    FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
      const int64_t at = first + v * kInts;
      const Vec<float> scaled =
          fma(narrow<float>(products[v]), load(steps_ + at), load(bounds.slacks + at));
      const Vec<float> value = fma(scaled, splat(-ref.step), term),
                       level = load(bounds.levels + at);
      found |= uint64_t{bits(Far ? value > level : value < level)} << (v * kInts);
    }
    return found;
  }

  struct Range {
    double low = NAN, high = NAN;  // both NaN if nothing is known
  };

  // Where a pair's |u − v|² lies.
  FASTMINE_INLINE Range range(int64_t query, const Rounded& ref, int32_t product) const {
    const double s = queries_[query].step, t = ref.step, moved = moved_ * (s + t);
    const double length =
        std::sqrt(2 * std::fabs(queries_[query].term + ref.term - s * t * product));
    return {(length - moved) * std::fabs(length - moved), (length + moved) * (length + moved)};
  }

  const int64_t stride;  // of a row's integers, in pairs
  const int64_t padded_width;

 private:
  // A rounded row's length. With what rounding adds, each entry still fits in 16 bits.
  static constexpr double kRadius = 32000;
  // Between these, every number in the test is well within float's range.
  static constexpr double kLeastSquare = 1e-24, kMostSquare = 1e30;
  static constexpr double kFloatError = 1e-6, kUnderflow = 1e-30;

  // `sign` is 1 to rule out what is above `limit`, and −1 for what is below it.
  void set(Bounds& bounds, int64_t query, double limit, double sign) const {
    const Rounded& own = queries_[query];
    const double moved = sign * moved_ * own.step, reach = limit + moved;
    const double level = (dot_ ? limit : reach * reach / 2) - own.term;
    bounds.slacks[query] = dot_ ? 2 * (kRadius + moved_) * moved : sign * moved_ * reach;
    bounds.levels[query] = level + sign * (kFloatError * std::fabs(level) + own.error + kUnderflow);
  }

  const bool dot_;
  const int64_t width_, pairs_;
  const double moved_;  // c, with room for the rounding of floats
  Buffer<double> centre_;
  double centre_square_;
  Buffer<Rounded> queries_;
  Buffer<float> steps_;
  Buffer<int32_t> panels_;  // the queries, kFilterPanel at a time, a line per pair of columns
};

}  // namespace fastmine
