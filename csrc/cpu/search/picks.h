// One positive and one negative for each anchor: the integer filter first, and whole rows for the
// anchors that it cannot narrow down. Results do not depend on which threads did what, since the
// filter never loses the true answer.
#pragma once

#include "api.h"
#include "cpu/distances/anchor_row.h"
#include "shortlist_scan.h"
#include "top3_scan.h"

namespace fastmine {

// The slots of an anchor's positive and negative, or −1.
struct Picks {
  int32_t positive, negative;
};

constexpr Pick kFarthest{true, -kInfinity<double>, kInfinity<double>, false};
constexpr Pick kNearest{false, -kInfinity<double>, kInfinity<double>, false};

template <class T>
bool filter_applies(const Points<T>& points) {
  return points.metric != Metric::kDot && !points.multi_hot();
}

template <class T>
Picks pick_from_row(const AnchorRow<T>& row, const Pick& positive, const Pick& negative) {
  auto pick_positive = [&](T below) {
    return row.pick_positive(positive.farthest, less_than<T>(positive.low),
                             std::min(below, at_most<T>(positive.high)));
  };
  auto pick_negative = [&](T from) {
    return row.pick_negative(negative.farthest, std::max(from, less_than<T>(negative.low)),
                             at_most<T>(negative.high));
  };
  if (positive.semihard) {
    const auto n = pick_negative(-kInfinity<T>);
    return {n.slot < 0 ? -1 : pick_positive(n.distance).slot, n.slot};
  }
  const auto p = pick_positive(kInfinity<T>);
  if (!negative.semihard) return {p.slot, pick_negative(-kInfinity<T>).slot};
  return {p.slot, p.slot < 0 ? -1 : pick_negative(next_above(p.distance)).slot};
}

template <class T>
void pick_from_rows(const Points<T>& points, const int32_t* anchors, int64_t count,
                    const Pick& positive, const Pick& negative, Picks* picks, double from) {
  auto make_body = [&](const AnchorRow<T>& row) {
    return [&] { picks[row.anchor] = pick_from_row(row, positive, negative); };
  };
  for_each_row(DistanceRows<T>(points), anchors, count, make_body, from, 1);
}

template <class T>
class HardestSearch {
 public:
  explicit HardestSearch(const Points<T>& points)
      : points_(points),
        quantized_(points),
        scan_(points, quantized_, points.pair_pool(points.anchor_count)) {}

  // Fills in the picks that it can, and returns the anchors that need their whole row.
  std::vector<int32_t> run(Picks* picks, bool with_positives) const {
    const int64_t count = points_.anchor_count;
    points_.row_pool(count).run_ranges(
        count, points_.rows_per_task(), [&](int64_t begin, int64_t end, int) {
          for (int64_t a = begin; a < end; ++a) {
            picks[a] = {with_positives ? resolve(a, Top3Scan::kPositives) : -1,
                        resolve(a, Top3Scan::kNegatives)};
            if (picks[a].positive == kUnresolved) picks[a].positive = search_class(a);
          }
        });

    std::vector<Query> queries;
    std::vector<int32_t> rest;
    for (int32_t a = 0; a < count; ++a) {
      if (picks[a].positive == kUnresolved) {
        rest.push_back(a);
      } else if (picks[a].negative == kUnresolved) {
        queries.push_back({a, limit(a, Top3Scan::kNegatives)});
      }
    }
    if (queries.empty()) return rest;
    auto found = [&](int32_t a, const Neighbor* nearest) { picks[a].negative = nearest->slot; };
    const auto unresolved = ShortlistScan<T>(points_, quantized_, 1).run(queries, found, 0.9, 0.95);
    rest.insert(rest.end(), unresolved.begin(), unresolved.end());
    return rest;
  }

 private:
  static constexpr int32_t kUnresolved = -2;

  // The largest key that the true extreme can have.
  int32_t limit(int64_t anchor, Top3Scan::Side side) const {
    const int32_t best = scan_.candidate(anchor, side, 0).key;
    if (side == Top3Scan::kNegatives) return quantized_.nearer_limit(best, Top3Scan::kKeyError);
    return ~quantized_.farther_limit(~best, Top3Scan::kKeyError);
  }

  // If the bound rules out the third candidate, the true extreme is one of the first two.
  int32_t resolve(int64_t anchor, Top3Scan::Side side) const {
    static_assert(kKept == 3);
    const auto first = scan_.candidate(anchor, side, 0), second = scan_.candidate(anchor, side, 1);
    if (first.key == Top3Scan::kNoKey) return -1;
    const int32_t most = limit(anchor, side);
    if (second.key > most) return first.slot;
    if (scan_.candidate(anchor, side, 2).key <= most) return kUnresolved;
    const double sign = side == Top3Scan::kPositives ? -1 : 1;
    return std::min(measured(points_, anchor, first.slot, sign),
                    measured(points_, anchor, second.slot, sign))
        .slot;
  }

  int32_t search_class(int64_t anchor) const {
    const auto [begin, end, own] = points_.anchors[anchor];
    if (end - begin > 48 + refinement_budget(points_)) return kUnresolved;
    Neighbor farthest{kInfinity<double>, INT32_MAX, -1};
    for (int32_t slot = begin; slot < end; ++slot) {
      if (slot != own) farthest = std::min(farthest, measured(points_, anchor, slot, -1));
    }
    return farthest.slot;
  }

  const Points<T>& points_;
  const Quantized quantized_;
  const Top3Scan scan_;
};

// Without `with_positives`, only the negatives are sure to be found.
template <class T>
Buffer<Picks> find_picks(const Points<T>& points, const Pick& positive, const Pick& negative,
                         bool with_positives = true) {
  auto same = [](const Pick& a, const Pick& b) {
    return a.farthest == b.farthest && a.low == b.low && a.high == b.high && !a.semihard;
  };
  Buffer<Picks> picks(points.anchor_count);
  if (filter_applies(points) && same(positive, kFarthest) && same(negative, kNearest)) {
    const auto rest = HardestSearch<T>(points).run(picks, with_positives);
    if (rest.empty()) return picks;
    pick_from_rows(points, rest.data(), rest.size(), positive, negative, picks, 0.95);
  } else {
    pick_from_rows(points, nullptr, points.anchor_count, positive, negative, picks, 0);
  }
  return picks;
}

}  // namespace fastmine
