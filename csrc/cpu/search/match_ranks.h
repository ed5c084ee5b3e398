// Retrieval's figures from whole rows, without sorting a row.
//
// Only an anchor's matches are sorted. Each negative is ranked among them, and a histogram of those
// ranks says how many negatives come before each match. The i-th match then has rank i + that
// count, and precision i ÷ rank.
#pragma once

#include "api.h"
#include "cpu/core/sort_order.h"
#include "cpu/distances/anchor_row.h"
#include "cpu/distances/ranks.h"

namespace fastmine {

template <class T>
class MatchRanks {
 public:
  MatchRanks(const AnchorRow<T>& row, const int64_t* groups, const int64_t* ref_groups)
      : row_(row),
        groups_(groups),
        ref_groups_(ref_groups),
        ranks_(row.length),
        distances_(row.length),
        rows_(row.length),
        negatives_before_(row.length + 1) {}

  // Writes the anchor's row of the result.
  void write(double* sums) {
    const int64_t count = sort_matches();
    if (count) count_negatives(count);
    double first = 0, within_count = 0, overall = 0;
    int64_t rank = 0;
    for (int64_t i = 0; i < count; ++i) {
      rank += 1 + negatives_before_[i];
      overall += double(i + 1) / rank;
      if (i == 0) first = rank;
      if (rank <= count) within_count = overall;
    }
    sums[0] = count, sums[1] = first, sums[2] = within_count, sums[3] = overall, sums[4] = rank;
  }

 private:
  // Puts the positives from other groups in order, and returns how many there are.
  int64_t sort_matches() {
    const Points<T>& points = row_.points;
    Buffer<int32_t> order(row_.positives);
    sort_order(row_.to_positives.data(), row_.positives, order);
    int64_t count = 0;
    for (int64_t p = 0; p < row_.positives; ++p) {
      const int32_t ref = points.row_of[row_.positive_slots[order[p]]];
      distances_[count] = row_.to_positives[order[p]], rows_[count] = ref;
      count += !groups_ || ref_groups_[ref] != groups_[points.anchor_row(row_.anchor)];
    }
    return count;
  }

  // For each match, counts the negatives between it and the match before it.
  void count_negatives(int64_t count) {
    const T *d = row_.to_negatives, *matches = distances_, farthest = matches[count - 1];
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
    const T* tie = std::lower_bound(distances_ + 0, distances_ + end, row_.to_negatives[slot]);
    const int32_t* rows = rows_;
    return std::lower_bound(rows + (tie - distances_), rows + end, row_.points.row_of[slot]) - rows;
  }

  const AnchorRow<T>& row_;
  const int64_t *groups_, *ref_groups_;
  Ranks<T> ranks_;
  Buffer<T> distances_;  // of the matches, in order
  Buffer<int32_t> rows_, negatives_before_;
};

template <class T>
void rank_matches(const Points<T>& points, const int64_t* groups, const int64_t* ref_groups,
                  double* sums) {
  auto make_body = [&](const AnchorRow<T>& row) {
    return [&, ranks = MatchRanks<T>(row, groups, ref_groups)]() mutable {
      ranks.write(sums + kRankEntries * int64_t{points.anchor_row(row.anchor)});
    };
  };
  for_each_row(DistanceRows<T>(points, Keep::kPanels), nullptr, points.anchor_count, make_body, 0,
               1);
}

}  // namespace fastmine
