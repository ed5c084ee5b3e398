// Distances between a few rows and any number of others.
//
// Preparing rows for the tiled kernels costs as much as a dozen distances to each. Here the long
// side is read once, where it lies, and nothing is prepared.
#pragma once

#include "cpu/core/batch.h"
#include "cpu/core/buffer.h"
#include "cpu/core/point.h"
#include "cpu/core/tile.h"
#include "cpu/core/widen.h"

namespace fastmine {

inline bool is_thin(const Batch& batch) {
  const double rows = batch.row_count, refs = batch.ref_count;
  const double prepared = batch.refs ? rows + refs : 2 * rows;
  return batch.metric != Metric::kDot && rows * refs <= (batch.width <= 8 ? 48 : 16) * prepared;
}

template <class T>
class ThinMatrix {
 public:
  ThinMatrix(const Batch& batch, const ThreadPool& pool)
      : batch_(batch),
        pool_(pool),
        few_anchors_(batch.row_count <= batch.ref_count),
        few_count_(std::min(batch.row_count, batch.ref_count)),
        many_count_(std::max(batch.row_count, batch.ref_count)),
        many_(side(!few_anchors_)),
        few_rows_(side(few_anchors_), batch.storage, few_count_ * batch.width, pool),
        few_(few_count_) {
    for (int64_t i = 0; i < few_count_; ++i) few_[i] = point_of_row(batch_, few_rows_.data, i);
  }

  // Writes d(i, j) to out[i·stride + j]. Returns false if a distance was not finite.
  bool write(T* out, int64_t stride) {
    const double work = double(many_count_) * (few_count_ + 4) * (batch_.width + 32);
    const int64_t step = round_up(ceil_div(1 << 15, batch_.width + 32), kLanes<T>);
    auto write_range = [&](int64_t begin, int64_t end, int) {
      const int64_t width = batch_.width;
      Buffer<T> scratch(is_half(batch_.storage) * kLanes<T> * width);
      each_vector<kLanes<T>>(end - begin, [&](int64_t offset, int64_t count) {
        const int64_t first = begin + offset;
        write_group(elements(many_, batch_.storage, first * width, count * width, scratch.data()),
                    first, count, out, stride);
      });
    };
    pool_.sized_for(work / 2).run_ranges(many_count_, step, write_range, 0, 0.9);
    return finite_;
  }

  // One entry again, in doubles.
  T exactly(int64_t anchor, int64_t ref) {
    const auto [few, many] = few_anchors_ ? std::pair(anchor, ref) : std::pair(ref, anchor);
    const int64_t width = batch_.width;
    Buffer<T> scratch(is_half(batch_.storage) * round_up(width, kLanes<T>));
    return exactly(
        few_[few],
        point_of_row(batch_, elements(many_, batch_.storage, many * width, width, scratch.data()),
                     0));
  }

 private:
  using V = Vec<T>;
  static constexpr int kTogether = std::min(4, kLanes<T>);

  const void* side(bool anchors) const {
    return anchors || !batch_.refs ? batch_.rows : batch_.refs;
  }

  void write_group(const T* rows, int64_t first, int64_t count, T* out, int64_t stride) {
    Point<T> group[kLanes<T>];
    uint32_t unfit = 0;
    for (int r = 0; r < kLanes<T>; ++r) {
      group[r] = point_of_row(batch_, rows, std::min<int64_t>(r, count - 1));
      if (batch_.normalize) unfit |= uint32_t{!group[r].scale_fits_float()} << r;
    }
    // Rows narrower than a vector are turned on their side, so that every lane has work.
    const bool narrow = batch_.width < kLanes<T>;
    V columns[kLanes<T>];
    if (narrow) {
      V scales = splat(T(1));
      for (int r = 0; batch_.normalize && r < kLanes<T>; ++r) scales[r] = group[r].scale;
      transpose_block(rows, batch_.width, count, batch_.width,
                      [&](int k, V column) { columns[k] = column * scales; });
    }
    V pair[2];
    for (int64_t i = 0; i < few_count_; ++i) {
      if (narrow) {
        pair[i % 2] = squares_to_columns(few_[i], columns);
      } else if (i % 2 == 0) {
        with_count<2>(few_count_ - i, [&](auto owns) {
          batch_.normalize ? squares_to<true, owns>(i, group, pair)
                           : squares_to<false, owns>(i, group, pair);
        });
      }
      const V squares = pair[i % 2];
      V d = batch_.metric == Metric::kEuclidean ? vsqrt(squares) : squares;
      if (batch_.metric == Metric::kCosine) d = cosine_distances(squares);
      uint32_t good = bits(squares < (sizeof(T) == 4 ? kMostFloatSquare : kInfinity<T> / 4));
      if (sizeof(T) == 4) {
        good &= bits(squares > least_float_square(batch_.normalize)) & ~unfit;
        if (!few_[i].scale_fits_float()) good = 0;
      }
      each_bit(~good & ((1u << count) - 1), [&](int r) { d[r] = exactly(few_[i], group[r]); });
      if (few_anchors_) store_first(out + i * stride + first, d, count);
      for (int r = 0; !few_anchors_ && r < count; ++r) out[(first + r) * stride + i] = d[r];
    }
  }

  V squares_to_columns(Point<T> own, const V* columns) const {
    V total{};
    for (int64_t k = 0; k < batch_.width; ++k) {
      const V difference = own.x[k] * T(own.scale) - columns[k];
      total = fma(difference, difference, total);
    }
    return total;
  }

  // From `Owns` of the few rows at once, so that each of the group's vectors is loaded less often.
  template <bool Scaled, int Owns>
  void squares_to(int64_t first_own, const Point<T>* group, V* totals) const {
    auto at = [](Point<T> point, int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
      return Scaled ? point.template at<T>(i, n) : load_first(point.x + i, n);
    };
    std::fill_n(totals, Owns, V{});
    V excess[Owns] = {};
    for (int64_t first = 0; first < batch_.width; first += kChain * kLanes<T>) {
      const int64_t length = std::min(kChain * kLanes<T>, batch_.width - first);
      V sums[Owns][kLanes<T>];
      for (int top = 0; top < kLanes<T>; top += kTogether) {
        V some[Owns][kTogether] = {};
        each_vector<kLanes<T>>(length, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
          FASTMINE_UNROLL for (int r = 0; r < kTogether; ++r) {
            prefetch(group[top + r].x + first + i, kLanes<T> * batch_.width);
            const V theirs = at(group[top + r], first + i, n);
            FASTMINE_UNROLL for (int own = 0; own < Owns; ++own) {
              const V difference = at(few_[first_own + own], first + i, n) - theirs;
              some[own][r] = fma(difference, difference, some[own][r]);
            }
          }
        });
        FASTMINE_UNROLL for (int own = 0; own < Owns; ++own)
            std::copy_n(some[own], kTogether, sums[own] + top);
      }
      for (int own = 0; own < Owns; ++own) {
        const V sum =
            fold_each(sums[own], [](V a, V b) { return even_lanes(a, b) + odd_lanes(a, b); });
        add_compensated(totals[own], excess[own], sum);
      }
    }
  }

  __attribute__((noinline)) T exactly(Point<T> a, Point<T> b) {
    const double square = squared_distance<double>(a, b, batch_.width);
    if (!std::isfinite(square)) {
      finite_.store(false, std::memory_order_relaxed);
    } else if (sizeof(T) == 4 && square > 0 && (square < 1e-36 || square > 1e36)) {
      throw NeedsDouble{};
    }
    return distance_from_squared(square, batch_.metric);
  }

  const Batch& batch_;
  const ThreadPool& pool_;
  const bool few_anchors_;
  const int64_t few_count_, many_count_;
  const void* many_;
  const Widened<T> few_rows_;
  Buffer<Point<T>> few_;
  std::atomic<bool> finite_ = true;
};

}  // namespace fastmine
