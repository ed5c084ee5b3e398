// Exact k nearest neighbours of a handful of queries in a large gallery.
//
// Only the queries are prepared. The gallery is read once, and a tile of its rows at a time is
// centred and multiplied with them. A pair is measured in doubles unless |z|² + |w|² − 2z·w, less
// all that rounding can have added, already rules it out. So no result depends on the threads.
#pragma once

#include <vector>

#include "candidates.h"
#include "cpu/core/batch.h"
#include "cpu/core/buffer.h"
#include "cpu/core/point.h"
#include "cpu/core/tile.h"
#include "cpu/core/widen.h"
#include "neighbor.h"

namespace fastmine {

// With fewer queries direct differences are faster, and with more the integer filter is.
inline bool is_gallery(const Batch& batch, int64_t k) {
  return batch.refs && batch.metric != Metric::kDot &&
         batch.row_count > std::clamp<int64_t>(batch.width / 24, 4, 10) && batch.row_count <= 128 &&
         batch.ref_count >= 256 * k + 16 * batch.row_count;
}

template <class T>
class GallerySearch {
 public:
  GallerySearch(const Batch& batch, int64_t k)
      : batch_(batch),
        beyond_(batch),
        k_(k),
        count_(batch.row_count),
        width_(batch.width),
        stride_(round_up(width_, kLanes<T>)),
        trusted_(1 - (width_ + 4 * kChain) * kRounding),
        widened_((2 - trusted_) / trusted_),
        query_rows_(batch.rows, batch.storage, count_ * width_, ThreadPool{}),
        queries_(count_),
        squares_(count_),
        floors_(round_up(count_, kPanel), -kInfinity<T>),
        centre_(stride_, T(0)),
        panels_(round_up(count_, kPanel) * width_) {
    for (int64_t q = 0; q < count_; ++q) {
      queries_[q] = point_of_row(batch_, query_rows_.data, q);
      each_vector<kLanes<T>>(width_, [&](int64_t i, int64_t n) {
        store(centre_ + i, load(centre_ + i) + queries_[q].template at<T>(i, n) / T(count_));
      });
    }
    Buffer<T> centred(count_ * stride_);
    for (int64_t q = 0; q < count_; ++q) squares_[q] = centre(queries_[q], centred + q * stride_);
    for (int64_t q = 0; beyond_ && q < count_; ++q) {
      const double reach = beyond_.lengths(q).first - unit_rounding();
      if (reach > 0) floors_[q] = reach * reach - underflow() - widened_ * squares_[q];
    }
    for (int64_t q = 0; q < count_; q += kPanel) {
      transpose_to_panel<kPanel>(centred + q * stride_, stride_, count_ - q, width_,
                                 panels_ + q * width_);
    }
  }

  // Calls found(query, its neighbours in order) for each query. Returns false instead if the rows
  // are out of T's range, or if the start of the gallery shows that little can be ruled out.
  template <class Found>
  bool run(const ThreadPool& whole_pool, Found found) {
    const int64_t refs = batch_.ref_count, start = std::max(32 * k_, refs / 128);
    Best first{std::vector<Neighbor>(count_ * k_, kNoNeighbor),
               std::vector<T>(round_up(count_, kPanel), -kInfinity<T>)};
    std::fill_n(first.bars.begin(), count_, kInfinity<T>);
    if (3 * search(0, start, first) > start * count_ || !in_range_) return false;

    const ThreadPool pool = whole_pool.sized_for(double(refs) * (count_ + 16) * (width_ + 16) / 8);
    std::vector<Best> workers(pool.size, first);
    auto search_range = [&](int64_t begin, int64_t end, int worker) {
      search(start + begin, start + end, workers[worker]);
    };
    pool.run_ranges(refs - start, kTileRows * ceil_div(1 << 15, width_ + 16), search_range, 0, 1);
    if (!in_range_) return false;

    for (int64_t q = 0; q < count_; ++q) {
      for (const Best& best : workers) {
        for (int64_t i = q * k_; i < (q + 1) * k_; ++i) {
          if (best.heaps[i].row >= start) keep(q, best.heaps[i], first);
        }
      }
      Neighbor* nearest = first.heaps.data() + q * k_;
      std::sort_heap(nearest, nearest + k_);
      for (int64_t i = 0; i < k_; ++i)
        nearest[i].distance = distance_from_squared(nearest[i].distance, batch_.metric);
      found(q, nearest);
    }
    return true;
  }

 private:
  using V = Vec<T>;
  static constexpr int kPanel = kTileVectors * kLanes<T>;
  static constexpr double kRounding = std::numeric_limits<T>::epsilon() / 2;

  struct Best {
    std::vector<Neighbor> heaps;  // k squared distances for each query, the largest first
    std::vector<T> bars;          // a row is ruled out if trusted·|w|² − 2z·w is above this
  };

  // Writes u − centre, and returns the trusted part of its square.
  FASTMINE_INLINE T centre(Point<T> point, T* to) {
    const double square = sum_squares<T>(width_, [&](int64_t i, int64_t n) {
      const V z = point.template at<T>(i, n) - load(centre_ + i);
      store(to + i, z);
      prefetch(point.x + i, 2 * kTileRows * width_);
      return z;
    });
    if (!(square < kMostFloatSquare && point.scale_fits_float())) in_range_ = false;
    return trusted_ * square;
  }

  // Returns how many pairs had to be measured.
  int64_t search(int64_t begin, int64_t end, Best& best) {
    Buffer<T> centred(kTileRows * stride_), scratch(is_half(batch_.storage) * kTileRows * stride_);
    int64_t measured = 0;
    for (int64_t top = begin; top < end && in_range_; top += kTileRows) {
      const int64_t height = std::min<int64_t>(kTileRows, end - top);
      const T* stored =
          elements(batch_.refs, batch_.storage, top * width_, height * width_, scratch.data());
      Point<T> points[kTileRows];
      const T* rows[kTileRows];
      T squares[kTileRows];
      for (int r = 0; r < kTileRows; ++r)
        points[r] = point_of_row(batch_, stored, std::min<int64_t>(r, height - 1));
      for (int r = 0; r < kTileRows; ++r) {
        rows[r] = centred + r * stride_;
        squares[r] = centre(points[r], centred + r * stride_);
      }
      for (int64_t first = 0; first < count_; first += kPanel) {
        uint64_t possible[kTileRows];
        with_count<kTileVectors>(ceil_div(count_ - first, kLanes<T>), [&](auto vectors) {
          sift<vectors>(rows, squares, first, best, possible);
        });
        for (int r = 0; r < height; ++r) {
          each_bit(possible[r],
                   [&](int bit) { ++measured, measure(first + bit, top + r, points[r], best); });
        }
      }
    }
    return measured;
  }

  template <int Vectors>
  __attribute__((noinline)) void sift(const T* const* rows, const T* squares, int64_t first,
                                      const Best& best, uint64_t* possible) const {
    V products[kTileRows][Vectors];
    accumulate_tile(products, rows, 1, panels_ + first * width_, kPanel, 0, width_, MultiplyAdd{});
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      possible[r] = 0;
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
        const V rest = fma(products[r][v], splat(T(-2)), splat(squares[r]));
        const V most = fma(products[r][v], splat(T(-2)), splat(T(widened_) * squares[r]));
        const int64_t query = first + v * kLanes<T>;
        const Mask<T> within =
            (rest < load(best.bars.data() + query)) & (most >= load(floors_ + query));
        possible[r] |= uint64_t{bits(within)} << (v * kLanes<T>);
      }
    }
  }

  void measure(int64_t query, int32_t row, Point<T> point, Best& best) const {
    if (batch_.self_indices && batch_.self_indices[query] == row) return;
    if (share_a_label(batch_, query, row)) return;
    const double square = squared_distance<double>(queries_[query], point, width_);
    if (beyond_.admits(query, distance_from_squared(square, batch_.metric)))
      keep(query, {square, row, row}, best);
  }

  void keep(int64_t query, Neighbor candidate, Best& best) const {
    Neighbor* heap = best.heaps.data() + query * k_;
    if (!(candidate < heap[0])) return;
    std::pop_heap(heap, heap + k_);
    heap[k_ - 1] = candidate;
    std::push_heap(heap, heap + k_);
    const double reach = std::sqrt(heap[0].distance) + unit_rounding();
    best.bars[query] = reach * reach + underflow() - squares_[query];
  }

  // Each unit row was rounded twice, and squares near T's smallest may have underflowed.
  double unit_rounding() const { return 4 * kRounding * batch_.normalize; }
  double underflow() const { return width_ * 1e3 * std::numeric_limits<T>::min(); }

  const Batch& batch_;
  const Beyond<T> beyond_;
  const int64_t k_, count_, width_, stride_;
  const double trusted_;  // the share of |z|² + |w|² that rounding cannot have added to a pair
  const double widened_;  // turns that share into the most that rounding can have left of them
  const Widened<T> query_rows_;
  Buffer<Point<T>> queries_;
  Buffer<T> squares_;
  Buffer<T> floors_;  // a row is too near if widened·trusted·|w|² − 2z·w is below this
  Buffer<T> centre_, panels_;
  std::atomic<bool> in_range_ = true;
};

}  // namespace fastmine
