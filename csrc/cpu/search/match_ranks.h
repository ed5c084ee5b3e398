// Retrieval's figures from whole rows, without sorting a row.
//
// Only an anchor's matches are sorted, and of those only the ones past its nearest negative. Each
// negative is ranked among them, and a histogram of those ranks says how many negatives come before
// each match. The i-th match then has rank i + that count, and precision i ÷ rank.
#pragma once

#include "cpu/core/sort_order.h"
#include "cpu/distances/anchor_row.h"
#include "cpu/distances/ranks.h"
#include "rank_sums.h"

namespace fastmine {

template <class T>
class MatchRanks {
 public:
  MatchRanks(const AnchorRow<T>& row, const int64_t* groups, const int64_t* ref_groups, bool whole)
      : row_(row),
        groups_(groups),
        ref_groups_(ref_groups),
        whole_(whole),
        ranks_(row.length),
        to_matches_(row.length + kLanes<T>),
        distances_(row.length + kLanes<T>),
        sorted_(row.length),
        rows_(row.length),
        sorted_rows_(row.length),
        tie_starts_(row.length),
        negatives_before_(row.length + 1) {}

  // Writes the anchor's row of the result.
  void write(double* sums) {
    const int64_t count = find_matches();
    const T nearest_negative = least(row_.to_negatives, row_.length);
    const int64_t leading =
        count_if(to_matches_, row_.positives, [&](Vec<T> d) { return d < nearest_negative; });
    int64_t ranked = 0;
    if (leading < count) {
      const T reach = whole_ || count <= kFewMatches ? kLargest : reach_of_first(count);
      ranked = sort_matches(nearest_negative, reach);
    }
    if (ranked) count_negatives(ranked);
    write_rank_sums(count, leading, ranked, negatives_before_, sums);
  }

 private:
  static constexpr T kLargest = std::numeric_limits<T>::max();
  static constexpr int kFewMatches = 16, kHalvings = 7;

  // These two take distances that are padded with infinity.
  static T least(const T* values, int64_t count) {
    Vec<T> found = splat(kInfinity<T>), other = found;  // two chains, to hide the latency
    for (int64_t j = 0; j < count; j += kLanes<T>)
      found = std::exchange(other, vmin(found, load(values + j)));
    return lane_min(vmin(found, other));
  }

  template <class Test>
  static int64_t count_if(const T* values, int64_t count, Test test) {
    int64_t found = 0;
    for (int64_t j = 0; j < count; j += kLanes<T>)
      found += std::popcount(bits(test(load(values + j))));
    return found;
  }

  int32_t row_of_positive(int64_t p) const { return row_.points.row_of[row_.positive_slots[p]]; }

  // Makes the positives from the anchor's own group infinitely far, and counts the others.
  int64_t find_matches() {
    std::copy_n(row_.to_positives.data(), row_.positives + kLanes<T>, to_matches_.data());
    int64_t count = row_.positives;
    for (int64_t p = 0; groups_ && p < row_.positives; ++p) {
      const bool own =
          ref_groups_[row_of_positive(p)] == groups_[row_.points.anchor_row(row_.anchor)];
      to_matches_[p] = own ? kInfinity<T> : to_matches_[p], count -= own;
    }
    return count;
  }

  // A distance within which lie the first match, and the first `places` rows.
  T reach_of_first(int64_t places) const {
    Vec<T> farthest = splat(-kInfinity<T>);
    for (int64_t p = 0; p < row_.positives; p += kLanes<T>) {
      const Vec<T> d = load(to_matches_ + p);
      farthest = vmax(farthest, d <= kLargest ? d : farthest);
    }
    T low = least(to_matches_, row_.positives), high = lane_max(farthest);
    for (int halving = 0; halving < kHalvings; ++halving) {
      const T middle = low + (high - low) / 2;
      auto within = [&](Vec<T> d) { return d <= middle; };
      const int64_t rows = count_if(to_matches_, row_.positives, within) +
                           count_if(row_.to_negatives, row_.length, within);
      (rows >= places ? high : low) = middle;
    }
    return high;
  }

  // Puts the matches from `low` to `high` in order, and returns how many there are.
  int64_t sort_matches(T low, T high) {
    int64_t count = 0;
    for (int64_t p = 0; p < row_.positives; p += kLanes<T>) {
      const Vec<T> d = load(to_matches_ + p);
      each_bit(bits(d >= low) & bits(d <= high), [&](int bit) {
        distances_[count] = to_matches_[p + bit], rows_[count++] = row_of_positive(p + bit);
      });
    }
    store(distances_ + count, splat(kInfinity<T>));
    Buffer<int32_t> order(count);
    sort_order(distances_.data(), count, order);
    for (int32_t i = 0; i < count; ++i) {
      sorted_[i] = distances_[order[i]], sorted_rows_[i] = rows_[order[i]];
      tie_starts_[i] = i && sorted_[i] == sorted_[i - 1] ? tie_starts_[i - 1] : i;
    }
    return count;
  }

  // For each match, counts the negatives between it and the match before it.
  void count_negatives(int64_t count) {
    const T *d = row_.to_negatives, *matches = sorted_, farthest = matches[count - 1];
    int32_t* bins = negatives_before_;
    ranks_.find(d, matches, count);
    std::fill_n(bins, count + 1, 0);
    for (int64_t first = 0; first < row_.length; first += kLanes<T>) {
      each_bit(bits(load(d + first) <= farthest), [&](int bit) {
        const int64_t slot = first + bit, rank = ranks_.of[slot];
        const bool tied = matches[std::max<int64_t>(rank - 1, 0)] == d[slot];
        ++bins[tied ? rank_in_tie(slot, rank) : rank];
      });
    }
  }

  // A negative comes after only those matches at its own distance that have a lower row.
  int64_t rank_in_tie(int64_t slot, int64_t end) const {
    const int64_t start = tie_starts_[end - 1];
    return start + count_below(sorted_rows_ + start, end - start, row_.points.row_of[slot]);
  }

  const AnchorRow<T>& row_;
  const int64_t *groups_, *ref_groups_;
  const bool whole_;
  Ranks<T> ranks_;
  Buffer<T> to_matches_;          // by positive
  Buffer<T> distances_, sorted_;  // of the matches that are ranked
  Buffer<int32_t> rows_, sorted_rows_, tie_starts_, negatives_before_;
};

template <class T>
void rank_matches(const Points<T>& points, const int64_t* groups, const int64_t* ref_groups,
                  bool whole, double* sums) {
  auto make_body = [&](const AnchorRow<T>& row) {
    return [&, ranks = MatchRanks<T>(row, groups, ref_groups, whole)]() mutable {
      ranks.write(sums + kRankEntries * int64_t{points.anchor_row(row.anchor)});
    };
  };
  for_each_row(DistanceRows<T>(points, Keep::kPanels), nullptr, points.anchor_count, make_body, 0,
               1);
}

}  // namespace fastmine
