// Exact k nearest neighbours: by the integer filter while k is small, and from whole rows
// otherwise.
#pragma once

#include "picks.h"
#include "sort_order.h"

namespace fastmine {

// Whether keeping shortlists costs less than the filter saves on whole rows, in rough cycles.
inline bool shortlists_pay(double k, double refs, double width) {
  return k * std::log2(1 + refs / k) * (50 + k) < refs * (width / 40 + 0.5);
}

// The k nearest of an unlabelled anchor's whole row, whose slots are in the caller's order.
template <class T>
class RowNeighbors {
 public:
  RowNeighbors(const AnchorRow<T>& row, int64_t k)
      : row_(row),
        k_(k),
        groups_(std::min(round_up(k + k / 2, kLanes<T>), row.length)),
        values_(row.length + kLanes<T>),
        slots_(row.length),
        order_(row.length),
        neighbors_(k) {}

  const Neighbor* find() {
    // The k-th smallest of some groups' minima is a bar that at least k entries do not pass.
    const T* d = row_.to_negatives;
    std::copy_n(d, groups_, values_.data());
    for (int64_t start = groups_; start < row_.length; start += groups_) {
      for (int64_t g = 0; g < std::min(groups_, row_.length - start); g += kLanes<T>) {
        store(values_ + g, vmin(load(values_ + g), load(d + start + g)));
      }
    }
    sort(groups_);
    const T bar = values_[order_[k_ - 1]];

    int64_t count = 0, at_bar = 0;
    for (int64_t j = 0; j < row_.length; j += kLanes<T>) {
      // Of a crowd that ties with the bar, only the first k can matter.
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

  const AnchorRow<T>& row_;
  const int64_t k_, groups_;
  Buffer<T> values_;
  Buffer<int32_t> slots_, order_;
  Buffer<Neighbor> neighbors_;
};

// Calls found(anchor, its k nearest references in order) for each anchor of an unlabelled batch.
template <class T, class Found>
void find_neighbors(const Points<T>& points, int64_t k, Found found) {
  const int64_t count = points.anchor_count;
  if (k == 1) {
    const Buffer<Picks> picks = find_picks(points, kFarthest, kNearest);
    points.row_team(count).run_ranges(
        count, points.rows_per_task(), [&](int64_t begin, int64_t end, int) {
          for (int64_t a = begin; a < end; ++a) {
            const Neighbor nearest = measured(points, a, picks[a].negative);
            found(a, &nearest);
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
    rest = ShortlistScan<T>(points, Quantized(points), k).run(queries, found, 0, 0.95);
    if (rest.empty()) return;
  }
  auto make_visitor = [&](const AnchorRow<T>& row) {
    return [&, nearest = RowNeighbors<T>(row, k)]() mutable { found(row.anchor, nearest.find()); };
  };
  visit_rows(DistanceRows<T>(points), rest.data(), rest.size(), make_visitor, filtered ? 0.95 : 0,
             1);
}

}  // namespace fastmine
