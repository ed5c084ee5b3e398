// Exact k nearest neighbours: by the integer filter while k is small, and from whole rows
// otherwise.
#pragma once

#include "cpu/core/sort_order.h"
#include "cpu/distances/thin_matrix.h"
#include "picks.h"

namespace fastmine {

constexpr int64_t kFewProducts = 1 << 18;

// Whether keeping shortlists costs less than the filter saves on whole rows, in rough cycles.
inline bool shortlists_pay(double k, double refs, double width) {
  return k * std::log2(1 + refs / k) * (50 + k) < refs * (width / 40 + 0.5);
}

// The k smallest of a row of distances, which is padded with infinity to whole vectors.
template <class T>
class RowNeighbors {
 public:
  RowNeighbors(int64_t length, int64_t k)
      : length_(length),
        k_(k),
        groups_(std::min(round_up(k + k / 2, kLanes<T>), length)),
        values_(length + kLanes<T>),
        slots_(length),
        order_(length),
        neighbors_(k) {}

  const Neighbor* find(const T* d) {
    // The k-th smallest of some groups' minima is a bound that at least k entries lie within.
    for (int64_t g = 0; g < groups_; g += kLanes<T>) {
      Vec<T> least = load(d + g);
      for (int64_t j = g + groups_; j < length_; j += groups_) least = vmin(least, load(d + j));
      store(values_ + g, least);
    }
    sort(groups_);
    const T bar = values_[order_[k_ - 1]];

    int64_t count = 0, at_bar = 0;
    for (int64_t j = 0; j < length_; j += kLanes<T>) {
      // Of many that tie with the bound, only the first k can matter.
      const Vec<T> some = load(d + j);
      each_bit(at_bar < k_ ? bits(some <= bar) : bits(some < bar), [&](int bit) {
        at_bar += d[j + bit] == bar;
        values_[count] = d[j + bit], slots_[count++] = j + bit;
      });
    }
    sort(count);
    for (int64_t i = 0; i < k_; ++i) {
      neighbors_[i] = {values_[order_[i]], slots_[order_[i]], slots_[order_[i]]};
    }
    return neighbors_;
  }

 private:
  void sort(int64_t count) {
    store(values_ + count, splat(kInfinity<T>));
    sort_order(values_.data(), count, order_);
  }

  const int64_t length_, k_, groups_;
  Buffer<T> values_;
  Buffer<int32_t> slots_, order_;
  Buffer<Neighbor> neighbors_;
};

// Copies the distances to the negatives beyond `least`, in the caller's order, which breaks ties.
template <class T>
void write_candidates(const AnchorRow<T>& row, T least, T* to) {
  const int32_t* row_of = row.points.row_of;
  each_vector<kLanes<T>>(row.points.ref_count, [&](int64_t first, int64_t count) {
    const Vec<T> d = load(row.to_negatives + first), kept = d > least ? d : kInfinity<T>;
    for (int64_t i = 0; i < count; ++i) to[row_of[first + i]] = kept[i];
  });
}

// Calls found(the caller's row, its k nearest negatives in order) for each anchor. Those that are
// missing are infinitely far.
template <class T, class Found>
void find_neighbors(const Points<T>& points, int64_t k, Beyond<T> beyond, Found found) {
  const int64_t count = points.anchor_count;
  auto found_for = [&](int64_t anchor, const Neighbor* neighbors) {
    found(points.anchor_row(anchor), neighbors);
  };
  // Batch-hard's scan has no lists to keep up, which counts where an anchor has few products.
  if (k == 1 && !beyond && points.ref_count * points.width <= kFewProducts) {
    const Buffer<Picks> picks = find_picks(points, kFarthest, kNearest, false);
    points.row_pool(count).run_ranges(
        count, points.rows_per_task(), [&](int64_t begin, int64_t end, int) {
          for (int64_t a = begin; a < end; ++a) {
            const int32_t slot = picks[a].negative;
            const Neighbor nearest = slot < 0 ? kNoNeighbor : measured(points, a, slot);
            found_for(a, &nearest);
          }
        });
    return;
  }

  std::vector<int32_t> rest(count);
  std::iota(rest.begin(), rest.end(), 0);
  const bool filtered = filter_applies(points) && shortlists_pay(k, points.ref_count, points.width);
  if (filtered) {
    std::vector<Query> queries(count);
    for (int32_t a = 0; a < count; ++a) queries[a].anchor = a;
    const Quantized quantized(points);
    rest =
        beyond
            ? ShortlistScan<T, true>(points, quantized, k, beyond).run(queries, found_for, 0, 0.95)
            : ShortlistScan<T>(points, quantized, k).run(queries, found_for, 0, 0.95);
    if (rest.empty()) return;
  }
  const bool narrowed = points.labelled() || beyond;
  auto make_body = [&](const AnchorRow<T>& row) {
    return [&, nearest = RowNeighbors<T>(row.length, k),
            candidates = Buffer<T>(narrowed * row.length, kInfinity<T>)]() mutable {
      if (narrowed) write_candidates(row, beyond[points.anchor_row(row.anchor)], candidates.data());
      found_for(row.anchor, nearest.find(narrowed ? candidates : row.to_negatives));
    };
  };
  for_each_row(DistanceRows<T>(points, Keep::kPanels), rest.data(), rest.size(), make_body,
               filtered ? 0.95 : 0, 1);
}

// The same for a thin batch. Returns false, having found nothing, if a distance is not finite.
template <class T, class Found>
bool find_thin_neighbors(const Batch& batch, int64_t k, const ThreadPool& pool, Found found) {
  const int64_t count = batch.row_count, length = round_up(batch.ref_count + 1, kLanes<T>);
  Buffer<T> matrix(count * length);
  ThinMatrix<T> thin(batch, pool);
  if (!thin.write(matrix, length)) return false;
  auto select = [&](int64_t begin, int64_t end, int) {
    RowNeighbors<T> nearest(length, k + 1);  // one more shows whether the k-th is nearly tied
    for (int64_t a = begin; a < end; ++a) {
      T* d = matrix + a * length;
      std::fill(d + batch.ref_count, d + length, kInfinity<T>);
      if (const int64_t own = own_row(batch, a); own >= 0) d[own] = kInfinity<T>;
      for (int64_t j = 0; batch.labels && j < batch.ref_count; ++j) {
        if (share_a_label(batch, a, j)) d[j] = kInfinity<T>;
      }
      if (const Beyond<T> beyond(batch); beyond) {
        // What is nearly at the bound is measured now, so that refining cannot take it across.
        const T least = beyond[a], low = least * T(1 - 1e-5), high = least * T(1 + 1e-5);
        for (int64_t j = 0; j < length; j += kLanes<T>) {
          each_bit(bits(load(d + j) > low) & bits(load(d + j) < high),
                   [&](int bit) { d[j + bit] = thin.exactly(a, j + bit); });
          store(d + j, load(d + j) > least ? load(d + j) : kInfinity<T>);
        }
      }
      const Neighbor* best = nearest.find(d);
      auto contested = [](const Neighbor& one, const Neighbor& next) {
        return one.distance > 0 && nearly_equal(one.distance, next.distance);
      };
      if (sizeof(T) == 4 && std::adjacent_find(best, best + k + 1, contested) != best + k + 1) {
        const T bar = std::min<T>(best[k - 1].distance * (1 + 1e-5), std::numeric_limits<T>::max());
        for (int64_t j = 0; j < length; j += kLanes<T>) {
          each_bit(bits(load(d + j) <= bar),
                   [&](int bit) { d[j + bit] = thin.exactly(a, j + bit); });
        }
        best = nearest.find(d);
      }
      found(a, best);
    }
  };
  pool.sized_for(4.0 * count * (length + 64 * k))
      .run_ranges(count, ceil_div(8192, length), select, 0.9, 1);
  return true;
}

}  // namespace fastmine
