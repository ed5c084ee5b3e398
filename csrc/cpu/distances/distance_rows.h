// Whole rows of the distance matrix, each entry accurate relative to itself.
//
// With z = u − centre (or a cluster's origin; see cluster_origins.h), an entry comes from the
// cheapest of three forms that is safe for it:
//   1. |zᵢ|² + |zⱼ|² − 2zᵢ·zⱼ, unless that has cancelled;
//   2. Σ(zᵢ − zⱼ)², unless the pair is so close that rounding z itself matters;
//   3. differences of the caller's own rows.
// The choice depends on the pair alone, so equal rows get equal distances, and ties stay ties.
#pragma once

#include "cluster_origins.h"
#include "cpu/core/tile.h"

namespace fastmine {

// The rows of the matrix that a thread works on at a time.
constexpr int64_t kBlockRows = 8 * kTileRows;
// A row of the matrix is padded to a multiple of this, and a word has a bit for each such column.
constexpr int64_t kTileColumns = kSlotAlignment;
// What all the threads' rows may take together, unless that is too little to work with.
constexpr int64_t kMostRowBytes = 80 << 20;

// Which copies of the points are kept. `compute` reads the references' panels, and a gradient reads
// the centred rows. Without those, `compute` centres its own rows again each time.
enum class Keep { kBoth, kRows, kPanels };

template <class T>
class DistanceRows {
 public:
  static constexpr int kPanel = kTileVectors * kLanes<T>;
  // Shares of |zᵢ|² + |zⱼ|² below which a squared distance is cancelled, and close.
  static constexpr T kCancelled = 0.25, kClose = 1.0 / 512;

  explicit DistanceRows(const Points<T>& points, Keep keep = Keep::kBoth)
      : points(points),
        clusters(points, points.metric != Metric::kDot && points.width > kAlwaysDirect),
        first_flag(round_up(points.width, kLanes<T>)),
        padded_width(first_flag + (clusters.any() ? ClusterOrigins<T>::kMost : 0)),
        stride(spread_over_cache(padded_width)),
        padded_count(round_up(points.ref_count, kTileColumns)),
        row_stride(spread_over_cache(padded_count)),
        squares(round_up(points.slot_count, kSlotAlignment), T(NAN)),  // no padding is ever close
        raw_(points.metric != Metric::kDot && points.width <= kAlwaysDirect && !points.normalize),
        keeps_rows_(keep != Keep::kPanels),
        centred_(keeps_rows_ * points.slot_count * stride),
        panels_((keep != Keep::kRows) * round_up(points.ref_count, kPanel) * points.width) {
    if (sizeof(T) == 4 && points.largest_square > kMostFloatSquare) throw NeedsDouble{};
    auto prepare = [&](int64_t begin, int64_t end, int) {
      Buffer<T> scratch(!keeps_rows_ * kPanel * stride);
      T* rows = keeps_rows_ ? centred_ + begin * stride : scratch;
      for (int64_t slot = begin; slot < end; ++slot) {
        if (!points.holds_row(slot)) continue;
        squares[slot] = centre_row(slot, rows + (slot - begin) * stride);
        check_underflow(points[slot]);
      }
      if (keep != Keep::kRows && begin < points.ref_count) make_panel(begin, rows);
    };
    points.row_pool(points.slot_count).run_ranges(points.slot_count, kPanel, prepare);
  }

  const T* centred(int64_t slot) const { return centred_ + slot * stride; }

  // Writes d(slots[r], j) to out[r·out_stride + j] for `count` ≤ kBlockRows slots, and for the
  // vectors of references that meet [begin, end).
  void compute(const int32_t* slots, int64_t count, T* out, int64_t out_stride, int64_t begin,
               int64_t end) const {
    int32_t padded_slots[kBlockRows];
    const T* rows[kBlockRows];
    Buffer<T> scratch;
    if (!keeps_rows_) scratch = Buffer<T>(kBlockRows * stride);
    for (int64_t r = 0; r < round_up(count, kTileRows); ++r) {
      const int32_t slot = padded_slots[r] = slots[std::min(r, count - 1)];
      if (!keeps_rows_) centre_row(slot, scratch + r * stride);
      rows[r] = raw_ ? points[slot].x : keeps_rows_ ? centred(slot) : scratch + r * stride;
    }
    auto strip = [&]<int Vectors>(int64_t column) {
      const int64_t columns = std::min<int64_t>(Vectors * kLanes<T>, points.ref_count - column);
      for (int64_t first = 0; first < count; first += kTileRows) {
        Tile<Vectors> tile;
        const int64_t height = std::min<int64_t>(kTileRows, count - first);
        distance_tile(rows + first, padded_slots + first, height, column, tile);
        for (int64_t r = 0; r < height; ++r) {
          each_vector<kLanes<T>>(columns, [&](int64_t i, int64_t n) {
            store_first(out + (first + r) * out_stride + column + i, tile[r][i / kLanes<T>], n);
          });
        }
      }
    };
    // A tile stays within one panel, and is narrower where the range covers only part of it.
    for (int64_t column = begin / kLanes<T> * kLanes<T>; column < end;) {
      const int64_t stop = std::min(end, round_up(column + 1, kPanel));
      with_count<kTileVectors>(ceil_div(stop - column, kLanes<T>),
                               [&](auto vectors) { strip.template operator()<vectors>(column); });
      column = stop;
    }
  }

  const Points<T>& points;
  const ClusterOrigins<T> clusters;
  // After a centred row's coordinates comes a flag for each cluster, if there are any. Carried
  // through the gradient's products, the flags add up each row's weights by cluster.
  const int64_t first_flag;
  const int64_t padded_width, stride;      // of a centred row
  const int64_t padded_count, row_stride;  // of a row of distances
  Buffer<T> squares;                       // |z|² for each slot

 private:
  using V = Vec<T>;
  template <int Vectors>
  using Tile = V[kTileRows][Vectors];
  // In so few dimensions, most tiles hold a cancelled pair, so all take form 2. Unless they must be
  // normalised it takes the caller's own rows, whose differences are good at any distance.
  static constexpr int64_t kAlwaysDirect = 16;

  struct AddSquaredDifference {
    FASTMINE_INLINE V operator()(V sum, V a, V b) const { return fma(a - b, a - b, sum); }
  };

  // Rows that are a multiple of 1 KB apart would share a few cache sets.
  static int64_t spread_over_cache(int64_t length) {
    return length * sizeof(T) % 1024 ? length : length + 64 / sizeof(T);
  }

  // Writes z, and returns |z|².
  double centre_row(int64_t slot, T* z) const {
    for (int64_t i = first_flag - kLanes<T>; i < padded_width; i += kLanes<T>) store(z + i, V{});
    const int cluster = clusters.of(slot);
    if (clusters.any()) z[first_flag + cluster] = 1;
    const Point<T> point = points[slot];
    auto keep = [&]<class W>(W, auto offset) {
      return sum_squares<W>(points.width, [&](int64_t i, int64_t n) {
        const Vec<W> exact = offset(i, n);
        store(z + i, narrow<T>(exact));
        return exact;
      });
    };
    double square = 0;
    if (points.centres_exactly() && !clusters.any()) {
      square = keep(T{}, [&](int64_t i, int64_t n) { return points.centred_exactly(point, i, n); });
    }
    if (square < kLeastFloatSquare) {
      square =
          keep(0.0, [&](int64_t i, int64_t n) { return clusters.offset(point, cluster, i, n); });
    }
    if (sizeof(T) == 4 && square > 0 && square < kLeastFloatSquare) throw NeedsDouble{};
    return square;
  }

  // Only between tiny entries can the square of a raw difference underflow.
  void check_underflow(Point<T> point) {
    each_vector<kLanes<T>>(raw_ && sizeof(T) == 4 ? points.width : 0, [&](int64_t i, int64_t n) {
      const V x = load_first(point.x + i, n), size = vmax(x, -x);
      if (bits(size > 0) & bits(size < T(1e-10))) may_underflow_ = true;
    });
  }

  void make_panel(int64_t first, const T* rows) {
    const int64_t count = std::min<int64_t>(kPanel, points.ref_count - first), width = points.width;
    T* panel = panels_ + first * width;
    if (!raw_) return transpose_to_panel<kPanel>(rows, stride, count, width, panel);
    for (int64_t r = 0; r < kPanel; ++r) {
      for (int64_t i = 0; i < width; ++i)
        panel[i * kPanel + r] = r < count ? points[first + r].x[i] : NAN;
    }
  }

  template <int Vectors, class Step>
  __attribute__((noinline)) void sum_tile(const T* const* rows, int64_t column, Tile<Vectors>& tile,
                                          Step step) const {
    const T* panel = panels_ + column / kPanel * kPanel * points.width + column % kPanel;
    const bool many_chains = points.width > kChain * kChain;
    Tile<Vectors> excess;
    for (int64_t begin = 0; begin < points.width; begin += kChain) {
      Tile<Vectors> sums;
      accumulate_tile(sums, rows, 1, panel, kPanel, begin, std::min(points.width, begin + kChain),
                      step);
      auto each_sum = [&](auto body) FASTMINE_INLINE_LAMBDA {
        FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v)
              body(tile[r][v], excess[r][v], sums[r][v]);
        }
      };
      if (!many_chains) {
        each_sum([&](V& total, V&, V sum) { total = begin ? total + sum : sum; });
      } else if (begin) {
        each_sum([](V& total, V& over, V sum) { add_compensated(total, over, sum); });
      } else {
        each_sum([](V& total, V& over, V sum) { total = sum, over = V{}; });
      }
    }
  }

  template <int Vectors>
  void distance_tile(const T* const* rows, const int32_t* slots, int64_t height, int64_t column,
                     Tile<Vectors>& tile) const {
    auto each_entry = [&](auto body) {
      for (int r = 0; r < height; ++r) {
        FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
          body(r, v, load(squares + column + v * kLanes<T>) + squares[slots[r]]);
        }
      }
    };
    if (points.metric == Metric::kDot) {
      sum_tile(rows, column, tile, MultiplyAdd{});
      return each_entry([&](int r, int v, V) { tile[r][v] = -tile[r][v]; });
    }

    const bool always_direct = points.width <= kAlwaysDirect;
    const AddSquaredDifference add_difference;
    uint32_t cancelled = 0;
    uint64_t close[kTileRows] = {};
    always_direct ? sum_tile(rows, column, tile, add_difference)
                  : sum_tile(rows, column, tile, MultiplyAdd{});
    // A row's distance to itself is known, and must not make the tile count as cancelled.
    auto set_diagonal = [&](auto value) {
      for (int r = 0; r < height; ++r) {
        const uint64_t at = slots[r] - column;
        if (at < Vectors * kLanes<T>)
          tile[r][at / kLanes<T>][at % kLanes<T>] = value(squares[slots[r]]);
      }
    };
    set_diagonal([&](T) { return always_direct ? kInfinity<T> : -kInfinity<T>; });
    auto find_close = [&](T share, T least) {
      V margin = splat(kInfinity<T>);
      each_entry([&](int r, int v, V both) {
        margin = vmin(fma(both, splat(-share), tile[r][v]), margin);
      });
      if (!bits(margin < least)) return;
      each_entry([&](int r, int v, V both) {
        close[r] |= uint64_t{bits(fma(both, splat(-share), tile[r][v]) < least)} << (v * kLanes<T>);
      });
    };
    if (always_direct) {
      if (!raw_) find_close(kClose, 0);
      if (may_underflow_) find_close(0, kLeastFloatSquare);
    } else if (clusters.any()) {
      each_entry([&](int r, int v, V) {
        const auto [both, between, same_cluster] = clusters.terms(slots[r], column + v * kLanes<T>);
        const V square = fma(tile[r][v], splat(T(-2)), both - between);
        // Offsets from different origins cannot be subtracted, so such a pair skips form 2.
        const uint32_t lost = bits(square < both * kCancelled), same = bits(same_cluster);
        cancelled |= lost & same;
        close[r] |= uint64_t{lost & ~same} << (v * kLanes<T>);
        tile[r][v] = square;
      });
    } else {
      V margin = splat(kInfinity<T>);
      each_entry([&](int r, int v, V both) {
        tile[r][v] = fma(tile[r][v], splat(T(-2)), both);
        margin = vmin(fma(both, splat(-kCancelled), tile[r][v]), margin);  // passes over NaN
      });
      cancelled = bits(margin < 0);
    }
    if (cancelled) {
      // Form 2 is taken only for the vectors of references that have a use for it.
      uint32_t wanted = 0;
      each_entry([&](int r, int v, V both) {
        const uint32_t lost = bits(tile[r][v] < both * kCancelled),
                       near = bits(tile[r][v] < both * kClose);
        close[r] |= uint64_t{near} << (v * kLanes<T>);
        wanted |= uint32_t{lost != near} << v;
      });
      const int first = std::countr_zero(wanted);
      if (wanted) {
        Tile<Vectors> direct;
        with_count<Vectors>(std::bit_width(wanted) - first, [&](auto vectors) {
          Tile<decltype(vectors)::value> part;
          sum_tile(rows, column + first * kLanes<T>, part, add_difference);
          for (int r = 0; r < kTileRows; ++r) std::copy_n(part[r], int{vectors}, direct[r] + first);
        });
        each_entry([&](int r, int v, V both) {
          if (!(wanted >> v & 1)) return;
          Mask<T> replace = tile[r][v] < both * kCancelled;
          if (clusters.any())
            replace &= clusters.terms(slots[r], column + v * kLanes<T>).same_cluster;
          tile[r][v] = replace ? direct[r][v] : tile[r][v];
        });
      }
    }
    if (points.metric == Metric::kEuclidean) {
      each_entry([&](int r, int v, V) { tile[r][v] = vsqrt(tile[r][v]); });
    } else if (points.metric == Metric::kCosine) {
      each_entry([&](int r, int v, V) { tile[r][v] = cosine_distances(tile[r][v]); });
    }
    set_diagonal([](T square) { return square - square; });
    for (int r = 0; r < height; ++r) {
      each_bit(close[r], [&](int bit) {
        tile[r][bit / kLanes<T>][bit % kLanes<T>] = points.close_distance(slots[r], column + bit);
      });
    }
  }

  const bool raw_, keeps_rows_;
  std::atomic<bool> may_underflow_ = false;
  Buffer<T> centred_;
  Buffer<T> panels_;
};

}  // namespace fastmine
