// The points rounded to 16-bit integers, q = round(scale·(u − centre)): the filter's arithmetic.
//
// Integer products are exact and twice as fast as float ones, so |qᵢ − qⱼ| is known exactly. By the
// triangle inequality it differs from scale·|uᵢ − uⱼ| by at most the two rows' rounding residuals.
// Distances here are half squares: ½|qᵢ − qⱼ|² = hᵢ + hⱼ − qᵢ·qⱼ, with h = ½|q|².
#pragma once

#include "cpu/core/tile.h"
#include "cpu/distances/points.h"

namespace fastmine {

// A lane holds two neighbouring 16-bit coordinates.
using Ints = Vec<int32_t>;
constexpr int kInts = kLanes<int32_t>;

#if defined(__aarch64__)
constexpr int kFilterVectors = 2;
struct PairSums {
  int32x4_t low, high;
};
FASTMINE_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return {vmlal_s16(sums.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(sums.high, x, y)};
}
FASTMINE_INLINE Ints total(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }
#else
constexpr int kFilterVectors = kTileVectors;
using PairSums = Ints;
FASTMINE_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  // As an intrinsic, GCC copies every sum to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(FASTMINE_X86)
  using Native = Vec<long long>;
  sums += (Ints)FASTMINE_X86(madd_epi16)((Native)a, (Native)b);
  asm("" : "+v"(sums));  // keeps each product next to its addition, so that none is spilled
  return sums;
#else
  return sums + (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
}
FASTMINE_INLINE Ints total(PairSums sums) { return sums; }
#endif

// Stores a vector, or half a vector, of integers in 16 bits each.
template <class V>
FASTMINE_INLINE void store_shorts(int32_t* to, V whole) {
  constexpr int kCount = sizeof(V) / sizeof(int32_t);
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i parts[2] = {};
  std::memcpy(parts, &whole, sizeof whole);
  const auto shorts = _mm_packs_epi32(parts[0], parts[1]);
#else
  const auto shorts = narrow<int16_t>(whole);
#endif
  std::memcpy(to, &shorts, kCount * sizeof(int16_t));
}

constexpr int kFilterPanel = kFilterVectors * kInts;
using FilterTile = Ints[kTileRows][kFilterVectors];

class Quantized {
 public:
  // No |q| passes this, so that half squares, which reach 2·kRadius², fit in 31 bits with room.
  static constexpr double kRadius = 32000;

  template <class T>
  explicit Quantized(const Points<T>& points)
      : half_squares(round_up(points.slot_count, kSlotAlignment), 0),
        pairs_(ceil_div(points.width, 2)),
        stride_(round_up(pairs_, kInts)),
        rows_(points.anchor_count * stride_),
        panels_(round_up(points.ref_count, kFilterPanel) * pairs_) {
    constexpr double kTooSmall = 1e-280;
    const double room = kRadius - std::sqrt(double(points.width));
    const double scale =
        points.largest_square > kTooSmall ? room / std::sqrt(points.largest_square) : 0;

    const ThreadPool pool = points.row_pool(points.slot_count);
    const int64_t panel_count = ceil_div(points.slot_count, kFilterPanel);
    Buffer<double> residuals(panel_count);
    Buffer<int32_t> spare(pool.size * kFilterPanel * stride_);
    pool.run(panel_count, [&](int64_t panel, int worker) {
      const int64_t begin = panel * kFilterPanel;
      const bool anchors = begin >= points.first_anchor;
      const int64_t count = std::clamp<int64_t>(
          (anchors ? points.slot_count : points.ref_count) - begin, 0, kFilterPanel);
      int32_t* rows = anchors ? rows_ + (begin - points.first_anchor) * stride_
                              : spare + worker * kFilterPanel * stride_;
      double residual = 0;
      for (int64_t r = 0; r < count; ++r) {
        int32_t* row = rows + r * stride_;
        residual =
            std::max(residual, points.in_floats ? round_row<T>(points, begin + r, scale, row)
                                                : round_row<double>(points, begin + r, scale, row));
      }
      residuals[panel] = residual;
      if (begin < points.ref_count) {
        transpose_to_panel<kFilterPanel>(rows, stride_, count, pairs_, panels_ + begin * pairs_);
      }
    });
    // Floats move a unit row by 1.2e-7 before it is rounded. The constant covers their other
    // errors.
    const double moved = std::sqrt(*std::max_element(residuals + 0, residuals + panel_count)) +
                         (points.in_floats ? 0.1 + points.normalize * 1.2e-7 * scale : 1e-3);
    scale_ = scale;
    slack_ = 4 * moved;  // two rows to a distance, and two distances to a comparison
  }

  const int32_t* anchor(int64_t number) const { return rows_ + number * stride_; }

  // qᵢ·qⱼ for a tile's anchors and the panel of references that starts at a slot; or for only some
  // of the panel's vectors, from `first` on.
  template <int Vectors = kFilterVectors>
  __attribute__((noinline)) void products(const int32_t* const* anchors, int64_t slot,
                                          FilterTile& tile, int first = 0) const {
    PairSums sums[kTileRows][Vectors];
    accumulate_tile(sums, anchors, 1, panels_ + slot * pairs_ + first * kInts, kFilterPanel, 0,
                    pairs_,
                    [](PairSums sum, Ints a, Ints b) { return add_pair_products(sum, a, b); });
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) tile[r][first + v] = total(sums[r][v]);
    }
  }

  // qᵢ·qⱼ for two anchors.
  int32_t product(int64_t a, int64_t b) const {
    PairSums sums{};
    each_vector<kInts>(pairs_, [&](int64_t i, int64_t n) {
      sums = add_pair_products(sums, load_first(anchor(a) + i, n), load_first(anchor(b) + i, n));
    });
    return lane_sum(total(sums));
  }

  // A reference whose half square is above nearer_limit(half), or below farther_limit(half), is
  // truly farther, or nearer, than one with that half square. Each may be wrong by `error`.
  int32_t nearer_limit(int32_t half, double error) const {
    const double reach = std::sqrt(2 * (half + error)) + slack_;
    return std::min(reach * reach / 2 + error, double(INT32_MAX - 1));
  }
  int32_t farther_limit(int32_t half, double error) const {
    const double reach = std::max(0.0, std::sqrt(2 * std::max(0.0, half - error)) - slack_);
    return reach * reach / 2 - error;
  }

  // A pair whose half square is below floor_for(length), or above ceiling_for(length), is truly
  // nearer, or farther, than that Euclidean distance.
  int32_t floor_for(double length, double error) const {
    const double reach = scaled(length) - slack_ / 2;
    return reach > 0 ? std::min(reach * reach / 2 - error, double(INT32_MAX)) : INT32_MIN;
  }
  int32_t ceiling_for(double length, double error) const {
    const double reach = scaled(length) + slack_ / 2;
    return length < 0 ? INT32_MIN : std::min(reach * reach / 2 + error, double(INT32_MAX));
  }

  Buffer<int32_t> half_squares;  // ⌊h⌋ for each slot

 private:
  double scaled(double length) const { return scale_ > 0 ? scale_ * length : 0; }

  // Returns the squared length of what rounding took away.
  template <class W, class T>
  FASTMINE_INLINE double round_row(const Points<T>& points, int64_t slot, double scale,
                                   int32_t* to) {
    // Adding this rounds to an integer.
    constexpr W kRounder = 1.5 / std::numeric_limits<W>::epsilon();
    const Point<T> point = points[slot];
    Vec<int32_t, kLanes<W>> squares{};
    const double residual = sum_squares<W>(points.width, [&](int64_t i, int64_t n) {
      const Vec<W> exact = points.template centred<W>(point, i, n) * W(scale);
      const Vec<W> rounded = (exact + kRounder) - kRounder;
      const auto whole = narrow<int32_t>(rounded);
      store_shorts(to + i / 2, whole);
      squares += whole * whole;
      return exact - rounded;
    });
    half_squares[slot] = lane_sum(squares) / 2;
    return residual;
  }

  const int64_t pairs_, stride_;
  Buffer<int32_t> rows_;    // the anchors, a row each
  Buffer<int32_t> panels_;  // the references, kFilterPanel at a time, a line per pair of columns
  double scale_, slack_;
};

}  // namespace fastmine
