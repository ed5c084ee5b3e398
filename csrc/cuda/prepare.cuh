// Step 1, a warp to a row: u = x / |x| in float64, and u − centre as a length and a float16
// direction, with the error of that rounding.
//
// Any centre leaves the distances as they are. The median of three rows is near enough to keep
// the bounds tight on a collapsed batch, ignores an outlier, and needs no pass over the batch.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/threads.cuh"

namespace fastmine::cuda {

struct PrepareArguments {
  Batch batch;
  Workspace space;
};

constexpr double kLongestBounded = 1e18;  // the product of two lengths must fit float32

// A row of the input, and the three that the centre comes from.
template <class T>
class CentredRow {
 public:
  __device__ CentredRow(const Batch& batch, const Workspace& space, int row)
      : columns_(space.columns), pairs_(space.pairs) {
    const int rows[kRows] = {row, space.rows / 6, space.rows / 2, space.rows * 5 / 6};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      starts_[i] = static_cast<const T*>(batch.rows) + int64_t(rows[i]) * columns_;
      scales_[i] = 1;
    }
    if (batch.normalize) normalize();
  }

  __device__ double scale() const { return scales_[0]; }

  // Calls visit(pair, u, u − centre) on this lane's pairs of columns.
  template <class Visit>
  __device__ void each_pair(Visit visit) const {
    each_raw_pair([&](int pair, const Doubles(&u)[kRows]) {
      visit(pair, u[0],
            Doubles{u[0].x - median(u[1].x, u[2].x, u[3].x),
                    u[0].y - median(u[1].y, u[2].y, u[3].y)});
    });
  }

 private:
  static constexpr int kRows = 4;

  static __device__ double median(double a, double b, double c) {
    return fmax(fmin(a, b), fmin(fmax(a, b), c));
  }

  // The product is never fused into a later sum, so that all warps see the same u.
  __device__ double scaled(int i, int column) const {
    const T stored = starts_[i][min(column, columns_ - 1)];
    return column < columns_ ? __dmul_rn(widen(stored), scales_[i]) : 0.0;
  }

  template <class Visit>
  __device__ void each_raw_pair(Visit visit) const {
#pragma unroll 1
    for (int first = lane_index(); first < pairs_; first += kPanel / 2) {
      Doubles values[2][kRows];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = 2 * (first + half * kLanes);
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          values[half][i] = {scaled(i, column), scaled(i, column + 1)};
      }
      visit(first, values[0]);
      visit(first + kLanes, values[1]);
    }
  }

  __device__ void normalize() {
    if constexpr (std::is_same_v<T, double>) {  // only these can have squares out of range
      double largest[kRows] = {};
      each_raw_pair([&](int, const Doubles(&x)[kRows]) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          largest[i] = fmax(largest[i], fmax(fabs(x[i].x), fabs(x[i].y)));
        }
      });
#pragma unroll
      for (int i = 0; i < kRows; ++i) scales_[i] = 1 / fmax(warp_max(largest[i]), 1e-308);
    }
    double squares[kRows] = {};
    each_raw_pair([&](int, const Doubles(&x)[kRows]) {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        squares[i] = fma(x[i].x, x[i].x, fma(x[i].y, x[i].y, squares[i]));
    });
    // The four roots are taken side by side, a lane each.
    double own = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const double total = warp_sum(squares[i]);
      if (lane_index() % kRows == i) own = total;
    }
    own = unit_scale(own);
#pragma unroll
    for (int i = 0; i < kRows; ++i) scales_[i] *= __shfl_sync(kAllLanes, own, i);
  }

  const T* starts_[kRows];
  double scales_[kRows];
  int columns_, pairs_;
};

// Each lane of the scan finds its operands of `multiply_tiles` in 16 adjacent bytes: for anchors
// those of one product, and for candidates those of two. A dot product does not mind that this
// shuffles the columns.
__device__ inline void store_direction(const Workspace& space, int row, int pair, unsigned halves) {
  const int blocks = space.pairs / 16, block = pair / 16;  // of 32 columns
  const int quarter = pair % 16 / 4, word = pair % 4;

  const int64_t product =
      ((int64_t(row / kStrip) * blocks + block) * 2 + word / 2) * 2 + row / 16 % 2;
  space.anchors[product * kLanes + row % 8 * 4 + quarter].words[word % 2 * 2 + row / 8 % 2] =
      halves;

  // A tile of candidates holds two members each of four groups.
  const int place = row / kTurnRows * kTurnRows + 2 * (row % kGroups) + row / kGroups % 2;
  const int64_t tile = int64_t(place / 8) * blocks + block;
  space.candidates[tile * kLanes + place % 8 * 4 + quarter].words[word] = halves;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) prepare_rows(const PrepareArguments arguments) {
  const Workspace& space = arguments.space;
  const int row = blockIdx.x * kWarps + warp_index();
  if (row >= space.rows) {
#pragma unroll 1
    for (int pair = lane_index(); pair < space.pairs; pair += kLanes) {
      store_direction(space, row, pair, 0);
    }
    if (lane_index() == 0) space.outlines[row] = {0, 0, kNever};
    return;
  }

  const CentredRow<T> centred(arguments.batch, space, row);
  double offset = 0;
  centred.each_pair([&](int pair, Doubles u, Doubles c) {
    // Infinity becomes NaN, which is how the later steps know non-finite input.
    space.units[int64_t(row) * space.pairs + pair] = {fma(u.x, 0.0, u.x), fma(u.y, 0.0, u.y)};
    offset += c.x * c.x + c.y * c.y;
  });
  offset = warp_sum(offset);

  const bool bounded = offset <= kLongestBounded * kLongestBounded;
  const double shrink = unit_scale(offset);
  float residual = 0;
  centred.each_pair([&](int pair, Doubles, Doubles c) {
    const float x = bounded ? float(c.x * shrink) : 0, y = bounded ? float(c.y * shrink) : 0;
    const __half low = __float2half_rn(x), high = __float2half_rn(y);
    store_direction(space, row, pair,
                    __half_as_ushort(low) | unsigned(__half_as_ushort(high)) << 16);
    const float lost_x = x - widen(low), lost_y = y - widen(high);
    residual += lost_x * lost_x + lost_y * lost_y;
  });
  // By Cauchy–Schwarz a product of directions is off by the sum of their residuals. Tensor cores
  // truncate as they add: between them, two rows allow 2⁻²² a column for that, and 2⁻¹⁹ for
  // float32.
  const float error = 1.01f * sqrtf(warp_sum(residual)) + space.pairs * 0x1p-22f + 0x1p-20f;

  if (lane_index() == 0) {
    space.scales[row] = centred.scale();
    space.offsets[row] = bounded ? offset : INFINITY;
    space.outlines[row] =
        bounded ? Outline{float(offset * shrink), error, 0} : Outline{0, 0, -kNever};
  }
}

}  // namespace fastmine::cuda
