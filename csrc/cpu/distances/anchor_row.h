// One anchor's row of distances, split into its positives and its negatives.
#pragma once

#include <optional>

#include "distance_rows.h"

namespace fastmine {

template <class T>
T next_above(T value) {
  if (value == kInfinity<T>) return value;
  // A subnormal would count as 0 under torch.set_flush_denormal.
  if (value == 0) return std::numeric_limits<T>::min();
  const auto raw = std::bit_cast<Int<T>>(value);
  return std::bit_cast<T>(Int<T>(raw < 0 ? raw - 1 : raw + 1));
}

// The t for which d < t says exactly that d < bound, or that d ≤ bound, for any finite d of type T.
// Which way a bound rounds cannot be predicted, so the choice is an index and not a branch.
template <class T>
T less_than(double bound) {
  const T choices[] = {T(bound), next_above(T(bound))};
  return choices[T(bound) < bound];
}
template <class T>
T at_most(double bound) {
  const T choices[] = {T(bound), next_above(T(bound))};
  return choices[T(bound) <= bound];
}

template <class T>
class AnchorRow {
 public:
  explicit AnchorRow(const DistanceRows<T>& rows)
      : points(rows.points),
        length(rows.padded_count),
        positive_slots(length + kLanes<T>),
        to_positives(length + kLanes<T>) {}

  // Calls body() with the row split. Afterwards `distances` is whole again, with infinite padding.
  template <class Body>
  void split(int64_t number, T* distances, Body body) {
    anchor = number;
    to_negatives = distances;
    positives = points.positives(anchor, positive_slots);
    negatives = points.negative_count(anchor, positives);
    const int32_t own = points.anchors[anchor].own;
    const T to_itself = own >= 0 ? std::exchange(distances[own], kInfinity<T>) : 0;
    std::fill(distances + points.ref_count, distances + length, kInfinity<T>);
    each_run([&](int64_t p, int64_t slot, int64_t n) {
      std::copy_n(distances + slot, n, to_positives + p);
      std::fill_n(distances + slot, n, kInfinity<T>);
    });
    store(to_positives + positives, splat(kInfinity<T>));
    body();
    scatter_positives(to_positives, distances);
    if (own >= 0) distances[own] = to_itself;
  }

  // Copies a value for each positive to its slot in a row.
  void scatter_positives(const T* values, T* row) const {
    each_run([&](int64_t p, int64_t slot, int64_t n) { std::copy_n(values + p, n, row + slot); });
  }

  struct Picked {
    int32_t slot = -1;
    T distance = 0;
  };

  // The nearest or farthest with low ≤ d < high.
  Picked pick_positive(bool farthest, T low, T high) const {
    const auto best = extreme(to_positives, positives, farthest, low, high);
    if (!best) return {};
    return {
        positive_slots[std::find(to_positives + 0, to_positives + positives, *best) - to_positives],
        *best};
  }

  Picked pick_negative(bool farthest, T low, T high) const {
    const auto best = extreme(to_negatives, length, farthest, low, high);
    if (!best) return {};
    // Slots are not in the caller's order, so look among the ties for the lowest row.
    Mask<T> lowest = splat<Int<T>>(INT32_MAX), at{};
    for (int64_t j = 0; j < length; j += kLanes<T>) {
      const auto rows =
          __builtin_convertvector(load<int32_t, kLanes<T>>(points.row_of + j), Mask<T>);
      const Mask<T> tied = load(to_negatives + j) == *best ? rows : lowest;
      at = tied < lowest ? iota<Int<T>>() + Int<T>(j) : at;
      lowest = vmin(tied, lowest);
    }
    return {int32_t(at[__builtin_ctz(bits(lowest == lane_min(lowest)))]), *best};
  }

  const Points<T>& points;
  const int64_t length;
  int64_t anchor = 0, positives = 0, negatives = 0;
  T* to_negatives = nullptr;  // by slot; infinite wherever there is no negative
  Buffer<int32_t> positive_slots;
  Buffer<T> to_positives;  // padded with infinity

 private:
  // Calls body(first positive, its slot, count) for runs of positives in consecutive slots.
  template <class Body>
  FASTMINE_INLINE void each_run(Body body) const {
    if (points.multi_hot()) {
      for (int64_t p = 0; p < positives; ++p) body(p, positive_slots[p], 1);
      return;
    }
    const auto [begin, end, own] = points.anchors[anchor];
    const int64_t before = positives < end - begin ? own - begin : positives;
    body(0, begin, before);
    if (before < positives) body(before, own + 1, positives - before);
  }

  static std::optional<T> extreme(const T* values, int64_t count, bool farthest, T low, T high) {
    const T sign = farthest ? -1 : 1;
    Vec<T> best = splat(kInfinity<T>);
    for (int64_t j = 0; j < count; j += kLanes<T>) {
      const Vec<T> d = load(values + j);
      best = vmin(best, d >= low ? (d < high ? d * sign : kInfinity<T>) : kInfinity<T>);
    }
    const T least = lane_min(best);
    return least < kInfinity<T> ? std::optional(least * sign) : std::nullopt;
  }
};

// Streams the rows of some anchors (all, if `anchors` is null). Each thread makes its own body
// with make_body(row), and then calls it once for each of its anchors.
template <class T, class MakeBody>
void for_each_row(const DistanceRows<T>& rows, const int32_t* anchors, int64_t count,
                  MakeBody make_body, double from, double to) {
  const Points<T>& points = rows.points;
  const ThreadPool pool = points.pair_pool(count);
  const int64_t room = kMostRowBytes / (rows.row_stride * sizeof(T));
  const int64_t step = std::min(
      round_up(ceil_div(std::clamp<int64_t>(room, 1, count), pool.size), kTileRows), kBlockRows);
  auto run_range = [&](int64_t begin, int64_t end, int) {
    int32_t slots[kBlockRows];
    for (int64_t i = begin; i < end; ++i) {
      slots[i - begin] = points.first_anchor + (anchors ? anchors[i] : i);
    }
    Buffer<T> distances(step * rows.row_stride);
    rows.compute(slots, end - begin, distances, rows.row_stride, 0, points.ref_count);
    AnchorRow<T> row(rows);
    auto body = make_body(row);
    for (int64_t r = 0; r < end - begin; ++r) {
      row.split(slots[r] - points.first_anchor, distances + r * rows.row_stride, std::ref(body));
    }
  };
  pool.run_ranges(count, step, run_range, from, to);
}

}  // namespace fastmine
