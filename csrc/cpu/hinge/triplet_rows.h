// The triplet rules, for one anchor's row: what they mine, its cost, and wⱼ = ∂cost/∂d(anchor, j).
//
// With the positives sorted, a negative forms a triplet of any kind with a run of them, which its
// rank gives. So a row costs M·log P steps, and no triplet is looked at. Only a soft or swapped
// cost over a band has to go through them all.
#pragma once

#include "cpu/core/exponential.h"
#include "cpu/core/sort_order.h"
#include "cpu/distances/anchor_row.h"
#include "cpu/distances/ranks.h"
#include "totals.h"

namespace fastmine {

// A positive's own row of distances, and of weights, which a swap needs.
template <class T>
struct PositiveRow {
  const T* distances;
  T* weights;
};

// Every method needs an anchor with a positive and a negative.
template <class T>
class TripletRows {
 public:
  TripletRows(const AnchorRow<T>& row, const TripletRule& rule)
      : row_(row), rule_(rule), order_(row.length) {}

  // For each of the row's positives, the slot of the nearest farther negative, or of the farthest.
  const int32_t* semihard_negatives() {
    const int64_t count = row_.positives;
    sort_order(row_.to_positives.data(), count, order_);
    Search& search = search_at(kLow);
    set_thresholds(search, [](double d) { return at_most<T>(d); });
    search.ranks.find(row_.to_negatives, search.thresholds, count);

    // The nearest negative in each gap between positives, in several ways as for a histogram.
    constexpr int kWays = 4;
    Buffer<Key> nearest((count + 1) * kWays, kNoKey);
    const Int<T>* ranks = search.ranks.of;
    const T* d = row_.to_negatives;
    const int32_t* row_of = row_.points.row_of;
    T far_enough = kInfinity<T>;  // a negative that is past all the positives
    for (int64_t begin = 0; begin < row_.length; begin += kTileColumns) {
      Vec<T> nearer = load(d + begin);
      FASTMINE_UNROLL for (int j = 0; j < kTileColumns; j += kLanes<T>) nearer =
          vmin(nearer, load(d + begin + j));
      if (!bits(nearer <= far_enough)) continue;
      if (!bits(nearer < search.thresholds[count - 1])) far_enough = lane_min(nearer);
      Key keys[kTileColumns];
      for (int j = 0; j < kTileColumns; ++j) keys[j] = key_of(d[begin + j], row_of[begin + j]);
      for (int j = 0; j < kTileColumns; j += kWays) {
        FASTMINE_UNROLL for (int way = 0; way < kWays; ++way) {
          Key& least = nearest[way * (count + 1) + ranks[begin + j + way]];
          least = vmin(least, keys[j + way]);
        }
      }
    }

    int32_t* picks = search.ranks.below;
    int32_t pick = -1;
    for (int64_t k = count; k > 0; --k) {
      Key least = kNoKey;
      for (int way = 0; way < kWays; ++way) least = vmin(least, nearest[way * (count + 1) + k]);
      if (least < key_of(kInfinity<T>, 0)) pick = row_.points.slot_of[uint32_t(least)];
      if (pick < 0) pick = row_.pick_negative(true, -kInfinity<T>, kInfinity<T>).slot;
      picks[order_[k - 1]] = pick;
    }
    return picks;
  }

  // The hinge over low < g ≤ high. Writes all the weights.
  Totals band(T* weights) {
    const int64_t count = row_.positives;
    sort_order(row_.to_positives.data(), count, order_);
    // A triplet is mined between the ends kLow and kHigh, and active between kLow and kActive.
    const Ranks<T>* low = nullptr;
    const Ranks<T>* high = nullptr;
    if (rule_.low > -kInfinity<double>) low = rank(kLow, [&](double d) { return low_end(d); });
    const Ranks<T>* active = rank(
        kActive, [&](double d) { return std::min(high_end(d), less_than<T>(d + rule_.margin)); });
    if (rule_.high < kInfinity<double>) {
      bool same = true;
      for (int64_t k = 0; k < count; ++k)
        same &= high_end(sorted(k)) == searches_[kActive]->thresholds[k];
      high = same ? active : rank(kHigh, [&](double d) { return high_end(d); });
    }

    WideSum<T> mined_distances, active_distances;
    const Mask<T> all = splat<Int<T>>(count), none{};
    const T* to_negatives = row_.to_negatives;
    const Int<T>*from_ranks = low ? low->of.data() : nullptr, *active_ranks = active->of,
          *high_ranks = high ? high->of.data() : nullptr;
    for (int64_t begin = 0, n = row_.length; begin < n; begin += kTileColumns) {
      Vec<T> mined_sum{}, active_sum{};
      FASTMINE_UNROLL for (int i = 0; i < kTileColumns; i += kLanes<T>) {
        const int64_t j = begin + i;
        const Vec<T> raw = load(to_negatives + j), d = raw < kInfinity<T> ? raw : Vec<T>{};
        const Mask<T> from = from_ranks ? load(from_ranks + j) : all;
        auto partners = [&](Mask<T> end) {
          return __builtin_convertvector(vmax(from - end, none), Vec<T>);
        };
        const Vec<T> active_partners = partners(load(active_ranks + j));
        store(weights + j, -active_partners);
        active_sum = fma(active_partners, d, active_sum);
        mined_sum = fma(partners(high_ranks ? load(high_ranks + j) : none), d, mined_sum);
      }
      mined_distances += mined_sum, active_distances += active_sum;
    }

    Totals totals;
    totals.add_triplets(0, 0, mined_distances.total());
    for (int64_t k = 0; k < count; ++k) {
      const int64_t from = low ? low->below[k] : 0;
      const double mined = std::max<int64_t>(0, (high ? high->below[k] : row_.negatives) - from);
      const double costly = std::max<int64_t>(0, active->below[k] - from);
      weights[row_.positive_slots[order_[k]]] = costly;
      totals.add_triplets(mined, mined * sorted(k), 0);
      totals.active += costly;
      totals.cost += costly * sorted(k);
    }
    totals.cost =
        std::max(0.0, totals.cost - active_distances.total() + totals.active * rule_.margin);
    totals.margin_slope = totals.active;
    return totals;
  }

  // Goes through the band's triplets with the row's positive number p, and adds their slopes, times
  // `weight`, to the weights.
  template <bool Soft, bool Swap>
  Totals enumerate_band(int64_t p, T weight, T* weights, PositiveRow<T> own) const {
    using V = Vec<T>;
    const T to_positive = row_.to_positives[p], margin = rule_.margin;
    const T low = low_end(to_positive), high = high_end(to_positive);
    const T corner = less_than<T>(to_positive + rule_.margin);
    const T* to_negatives = row_.to_negatives;
    WideSum<T> costs, slopes, distances;
    Mask<T> mined{};
    for (int64_t begin = 0; begin < row_.length; begin += kShortRun<T>) {
      V cost_sum{}, slope_sum{}, distance_sum{};
      for (int64_t j = begin; j < std::min(row_.length, begin + kShortRun<T>); j += kLanes<T>) {
        const V d = load(to_negatives + j);
        const Mask<T> in_band = (d >= low ? d : high) < high;
        const V nearer = Swap ? vmin(load(own.distances + j), d) : d;
        const V excess = (to_positive - nearer) + margin;
        V cost = vmax(excess, V{}), slope = nearer < corner ? splat(T(1)) : V{};
        if (Soft) {
          const V small = exp_nonpositive(vmin(excess, -excess));
          cost += log1p_unit(small);
          slope = (excess > 0 ? splat(T(1)) : small) / (1 + small);
        }
        slope = in_band ? slope : V{};
        cost_sum += slope > 0 ? cost : V{};
        slope_sum += slope;
        distance_sum += in_band ? d : V{};
        mined -= in_band;
        const V swapped = Swap ? (nearer < d ? slope : V{}) : V{};
        store(weights + j, load(weights + j) - weight * (slope - swapped));
        if (Swap) store(own.weights + j, load(own.weights + j) - weight * swapped);
      }
      costs += cost_sum, slopes += slope_sum, distances += distance_sum;
    }
    Totals totals;
    const double count = lane_sum(mined);
    totals.add_triplets(count, count * to_positive, distances.total());
    totals.cost = costs.total(), totals.margin_slope = slopes.total();
    totals.active = Soft ? count : slopes.total();
    weights[row_.positive_slots[p]] += weight * slopes.total();
    return totals;
  }

  // A negative is in the band of a positive at distance d if low_end(d) ≤ its own < high_end(d).
  T low_end(double d) const { return at_most<T>(d + rule_.low); }
  T high_end(double d) const { return at_most<T>(d + rule_.high); }

 private:
  enum End { kLow, kActive, kHigh };

  // Orders negatives by distance, and then by the caller's row, in one comparison with no branch.
  using Key = std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>;
  static constexpr Key kNoKey = ~Key{0};
  static FASTMINE_INLINE Key key_of(T distance, uint32_t row) {
    return Key{ordered_bits(distance)} << (8 * sizeof(T)) | row;
  }

  struct Search {
    explicit Search(int64_t length) : thresholds(length), ranks(length) {}
    Buffer<T> thresholds;
    Ranks<T> ranks;
  };

  double sorted(int64_t k) const { return row_.to_positives[order_[k]]; }

  Search& search_at(End end) {
    return searches_[end] ? *searches_[end] : searches_[end].emplace(row_.length);
  }

  template <class Threshold>
  void set_thresholds(Search& search, Threshold threshold) const {
    for (int64_t k = 0; k < row_.positives; ++k) search.thresholds[k] = threshold(sorted(k));
  }

  template <class Threshold>
  const Ranks<T>* rank(End end, Threshold threshold) {
    Search& search = search_at(end);
    set_thresholds(search, threshold);
    search.ranks.find(row_.to_negatives, search.thresholds, row_.positives);
    search.ranks.count_below(row_.positives);
    return &search.ranks;
  }

  const AnchorRow<T>& row_;
  const TripletRule rule_;
  Buffer<int32_t> order_;  // of the positives, nearest first
  std::optional<Search> searches_[3];
};

}  // namespace fastmine
