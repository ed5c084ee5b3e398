// One warp's search for an anchor's hardest positive or negative.
//
// It measures the candidate with the lowest bound, by direct differences in float64, and then every
// candidate whose bound does not rule it out. Usually there is none. The answer is thus float64's
// on any input; a tight cluster only takes longer.
#pragma once

#include "cuda/threads.cuh"

namespace fastmine::cuda {

// `squared` is NaN if the search met a non-finite row. Such rows have no bound, so between its two
// sides every anchor meets one.
struct Found {
  double squared;
  int row;  // or −1
};

class Search {
 public:
  __device__ Search(const Workspace& space, const int64_t* labels, int anchor, Side side)
      : space_(space), labels_(labels), anchor_(anchor), side_(side) {
    const double offset = space.offsets[anchor];
    // The allowances are for rounding in float64 and for underflow in float32.
    base_ = offset < INFINITY ? sign() * offset - 1e-10 * offset - 1e-37 : -INFINITY;
  }

  // `open` is shared memory of this warp's.
  __device__ Found run(int (&open)[kGroups]) {
    const Leaders* all = space_.leaders + (int64_t(anchor_) * kSides + side_) * kGroups;
    Leaders leaders[2];
    int rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      leaders[i] = all[group(i)];
      rows[i] = member_row(group(i), __float_as_uint(leaders[i].first) & space_.member_mask);
      if (rows[i] == anchor_) leaders[i].first = kNever;
    }

    const float lowest = -warp_max(-fminf(leaders[0].first, leaders[1].first));
    const int holder = first_lane(leaders[0].first == lowest || leaders[1].first == lowest);
    const int favourite[1] = {
        __shfl_sync(kAllLanes, leaders[0].first == lowest ? rows[0] : rows[1], holder)};
    // With no favourite the anchor stands in, to show whether it is finite itself.
    const int itself[1] = {anchor_};
    if (is_candidate(lowest)) {
      measure(favourite);
    } else {
      measure(itself);
    }

    // A group whose second bound is low enough may hide a third, so all its members are measured.
    int open_count = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool is_open = may_win(leaders[i].second);
      const unsigned ballot = __ballot_sync(kAllLanes, is_open);
      if (is_open) open[open_count + rank_in(ballot)] = group(i);
      open_count += __popc(ballot);
      measure_wanted(!is_open && rows[i] != favourite[0] && may_win(leaders[i].first), rows[i]);
    }
    __syncwarp();
    sweep(open, open_count);
    return {sign() * score_, row_};
  }

 private:
  static constexpr int kAtOnce = 4;

  static __device__ int group(int i) { return i * kLanes + lane_index(); }
  static __device__ int first_lane(bool holds) {
    return __ffs(__ballot_sync(kAllLanes, holds)) - 1;
  }
  static __device__ bool is_candidate(float key) { return key < kNever / 2; }
  __device__ double sign() const { return side_ == kPositive ? -1 : 1; }

  __device__ bool may_win(float key) const {
    // The member's number replaced the bound's last bits; assume the worst of them.
    const unsigned bits = __float_as_uint(key), mask = space_.member_mask;
    const float bound = fminf(__uint_as_float(bits & ~mask), __uint_as_float(bits | mask));
    return is_candidate(key) && (bound < -kNever / 2 ? -INFINITY : bound + base_) <= score_;
  }

  __device__ void sweep(const int (&open)[kGroups], int open_count) {
    const int items = open_count * space_.members;
    for (int first = 0; first < items && !isnan(score_); first += kLanes) {
      const int item = first + lane_index();
      const int row = member_row(open[item % open_count], item / open_count);
      const bool present = row < space_.rows && row != anchor_;
      measure_wanted(present && (labels_[row] == labels_[anchor_]) == (side_ == kPositive), row);
    }
  }

  // Each lane may name one row.
  __device__ void measure_wanted(bool wanted, int row) {
    unsigned waiting = __ballot_sync(kAllLanes, wanted);
    while (waiting) {
      int rows[kAtOnce], holder = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (waiting) holder = __ffs(waiting) - 1;  // else the last row is repeated
        waiting &= waiting - 1;
        rows[i] = __shfl_sync(kAllLanes, row, holder);
      }
      measure(rows);
    }
  }

  // Equal rows give equal bits, whatever N is, so ties are true ties.
  template <int N>
  __device__ void measure(const int (&rows)[N]) {
    double squares[N] = {};
#pragma unroll 1
    for (int first = lane_index(); first < space_.pairs; first += kPanel / 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Doubles own = space_.unit(anchor_)[first + half * kLanes];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const Doubles other = space_.unit(rows[i])[first + half * kLanes];
          const double x = own.x - other.x, y = own.y - other.y;
          squares[i] = fma(x, x, fma(y, y, squares[i]));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const double score = sign() * warp_sum(squares[i]);
      const bool wins = score < score_ || (score == score_ && unsigned(rows[i]) < unsigned(row_));
      if (isnan(score) || (wins && rows[i] != anchor_)) {
        score_ = score;
        row_ = rows[i];
      }
    }
  }

  const Workspace& space_;
  const int64_t* labels_;
  int anchor_;
  Side side_;
  double base_;  // what turns a bound from the scan into a bound on the score
  double score_ = INFINITY;
  int row_ = -1;
};

}  // namespace fastmine::cuda
