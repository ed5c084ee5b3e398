// The points rounded to 16-bit integers, q = round(scale·(u − centre)): the filter's arithmetic.
//
// Integer products are exact and twice as fast as float ones, so |qᵢ − qⱼ| is known exactly. By the
// triangle inequality it differs from scale·|uᵢ − uⱼ| by at most the two rows' rounding residuals.
// Distances here are "halves": ½|qᵢ − qⱼ|² = hᵢ + hⱼ − qᵢ·qⱼ, with h = ½|q|².
#pragma once

#include "cpu/tile.h"
#include "points.h"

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

// Stores whole numbers as 16-bit integers.
FASTMINE_INLINE void store_shorts(int32_t* to, Vec<double> whole) {
#if defined(__AVX512F__)
  const auto shorts = _mm256_cvtepi32_epi16(_mm512_cvtpd_epi32(whole));
#elif defined(FASTMINE_X86)
  const auto shorts = _mm_packs_epi32(FASTMINE_X86(cvtpd_epi32)(whole), __m128i{});
#else
  const auto shorts = __builtin_convertvector(narrow<int32_t>(whole), Vec<int16_t, kDoubles>);
#endif
  std::memcpy(to, &shorts, kDoubles * sizeof(int16_t));
}

constexpr int kFilterPanel = kFilterVectors * kInts;
using FilterTile = Ints[kTileRows][kFilterVectors];

class Quantized {
 public:
  template <class T>
  explicit Quantized(const Points<T>& points)
      : halves(round_up(points.slot_count, kSlotAlignment), 0),
        pairs_(ceil_div(points.width, 2)),
        stride_(round_up(pairs_, kInts)),
        rows_(points.anchor_count * stride_),
        panels_(round_up(points.ref_count, kFilterPanel) * pairs_) {
    // No |q| passes kRadius, so that halves, which reach 2·kRadius², fit in 31 bits with room.
    constexpr double kRadius = 32000, kTooSmall = 1e-280;
    const double room = kRadius - std::sqrt(double(points.width));
    const double scale =
        points.largest_square > kTooSmall ? room / std::sqrt(points.largest_square) : 0;

    const Team team = points.row_team(points.slot_count);
    const int64_t panel_count = ceil_div(points.slot_count, kFilterPanel);
    Buffer<double> residuals(panel_count);
    Buffer<int32_t> spare(team.size * kFilterPanel * stride_);
    team.run(panel_count, [&](int64_t panel, int worker) {
      const int64_t begin = panel * kFilterPanel;
      const bool anchors = begin >= points.first_anchor;
      const int64_t count = std::clamp<int64_t>(
          (anchors ? points.slot_count : points.ref_count) - begin, 0, kFilterPanel);
      int32_t* rows = anchors ? rows_ + (begin - points.first_anchor) * stride_
                              : spare + worker * kFilterPanel * stride_;
      double residual = 0;
      for (int64_t r = 0; r < count; ++r) {
        residual = std::max(residual, round_row(points, begin + r, scale, rows + r * stride_));
      }
      residuals[panel] = residual;
      if (begin < points.ref_count) {
        transpose_to_panel<kFilterPanel>(rows, stride_, count, pairs_, panels_ + begin * pairs_);
      }
    });
    // Two rows to a distance, two distances to a comparison, and a little for double's rounding.
    slack_ = 4 * std::sqrt(*std::max_element(residuals + 0, residuals + panel_count)) + 1e-3;
  }

  const int32_t* anchor(int64_t number) const { return rows_ + number * stride_; }

  // qᵢ·qⱼ for a tile's anchors and the panel of references that starts at a slot.
  __attribute__((noinline)) void products(const int32_t* const* anchors, int64_t slot,
                                          FilterTile& tile) const {
    PairSums sums[kTileRows][kFilterVectors];
    accumulate_tile(sums, anchors, 1, panels_ + slot * pairs_, kFilterPanel, 0, pairs_,
                    [](PairSums sum, Ints a, Ints b) { return add_pair_products(sum, a, b); });
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) tile[r][v] = total(sums[r][v]);
    }
  }

  // A reference whose half is above nearer_limit(half), or below farther_limit(half), is truly
  // farther, or nearer, than one with that half. Each half may be wrong by `error`.
  int32_t nearer_limit(int32_t half, double error) const {
    const double reach = std::sqrt(2 * (half + error)) + slack_;
    return std::min(reach * reach / 2 + error, double(INT32_MAX - 1));
  }
  int32_t farther_limit(int32_t half, double error) const {
    const double reach = std::max(0.0, std::sqrt(2 * std::max(0.0, half - error)) - slack_);
    return reach * reach / 2 - error;
  }

  Buffer<int32_t> halves;  // ⌊h⌋ for each slot

 private:
  // Returns the squared length of what rounding took away.
  template <class T>
  double round_row(const Points<T>& points, int64_t slot, double scale, int32_t* to) {
    // Adding 1.5·2⁵² rounds to an integer.
    constexpr double kRounder = 6755399441055744.0;
    const Point<T> point = points[slot];
    Vec<double> squares{}, residuals{};
    each_vector<kDoubles>(points.width, [&](int64_t i, int64_t n) {
      const Vec<double> exact = points.centred(point, i, n) * scale;
      const Vec<double> rounded = (exact + kRounder) - kRounder;
      store_shorts(to + i / 2, rounded);
      squares = fma(rounded, rounded, squares);
      residuals = fma(exact - rounded, exact - rounded, residuals);
    });
    halves[slot] = lane_sum(squares) / 2;
    return lane_sum(residuals);
  }

  const int64_t pairs_, stride_;
  Buffer<int32_t> rows_;    // the anchors, a row each
  Buffer<int32_t> panels_;  // the references, kFilterPanel at a time, a line per pair of columns
  double slack_;
};

}  // namespace fastmine
