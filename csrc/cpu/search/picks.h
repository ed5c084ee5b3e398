// One positive and one negative for each anchor: the integer filter first, then subproblems, and
// whole rows for the anchors that remain. Results do not depend on which threads did what, since
// the filter never loses the true answer.
#pragma once

#include "api.h"
#include "cpu/distances/anchor_row.h"
#include "shortlist_scan.h"
#include "subproblems.h"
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

// If all the rows are one point, every pair ties, and the lowest rows win.
inline void pick_lowest_rows(const Relations& relations, Picks* picks) {
  int64_t first_negative = 0;  // no earlier row is a negative of the present class
  for (int64_t a = 0; a < relations.anchor_count; ++a) {
    const auto [begin, end, own] = relations.anchors[a];
    // Clang before 16 cannot capture a structured binding.
    auto skip_class = [&, begin = begin, end = end](int64_t row) {
      while (row < relations.ref_count && begin <= relations.slot_of[row] &&
             relations.slot_of[row] < end)
        ++row;
      return row;
    };
    if (a == 0 || begin != relations.anchors[a - 1].begin || end != relations.anchors[a - 1].end)
      first_negative = skip_class(0);
    const bool is_own = own >= 0 && relations.row_of[own] == first_negative;
    const int64_t row = is_own ? skip_class(first_negative + 1) : first_negative;
    const int32_t positive = begin + (begin == own);
    picks[a] = {positive < end ? positive : -1,
                row < relations.ref_count ? relations.slot_of[row] : -1};
  }
}

template <class T>
class HardestSearch {
 public:
  // Without `with_positives`, only the negatives are sure to be found. Subproblems may be nested
  // `depth` deep.
  static void find(const Points<T>& points, Picks* picks, bool with_positives, int depth = 2) {
    if (points.largest_square == 0) return pick_lowest_rows(points, picks);
    const auto rest = HardestSearch(points, depth).run(picks, with_positives);
    if (!rest.empty())
      pick_from_rows(points, rest.data(), rest.size(), kFarthest, kNearest, picks, 0.95);
  }

 private:
  static constexpr int32_t kUnresolved = -2;

  HardestSearch(const Points<T>& points, int depth)
      : points_(points),
        depth_(depth),
        quantized_(points),
        scan_(points, quantized_, points.pair_pool(points.anchor_count)) {}

  // Fills in the picks that it can, and returns the anchors that need their whole row.
  std::vector<int32_t> run(Picks* picks, bool with_positives) const {
    each_index(points_.anchor_count, [&](int64_t a) {
      picks[a] = {with_positives ? resolve(a, Top3Scan::kPositives) : -1,
                  resolve(a, Top3Scan::kNegatives)};
    });
    std::vector<int32_t> rest;  // those that lack a positive, and in the end anything
    std::vector<Query> queries;
    for (int32_t a = 0; a < points_.anchor_count; ++a) {
      if (picks[a].positive == kUnresolved) rest.push_back(a);
      if (picks[a].negative == kUnresolved) queries.push_back({a, limit(a, Top3Scan::kNegatives)});
    }
    if (depth_ > 0) {
      std::vector<Subproblem> subproblems;
      split_by_class(points_, rest, subproblems);
      split_by_cluster(points_, quantized_, queries, subproblems);
      solve_all(subproblems, picks);
    }

    each_index(rest.size(), [&](int64_t i) { picks[rest[i]].positive = search_class(rest[i]); });
    std::erase_if(rest, [&](int32_t a) { return picks[a].positive != kUnresolved; });
    std::erase_if(queries, [&](Query q) { return picks[q.anchor].positive == kUnresolved; });
    if (queries.empty()) return rest;
    // A scan of every anchor is symmetric, and wants them in order.
    std::sort(queries.begin(), queries.end(), [](Query a, Query b) { return a.anchor < b.anchor; });
    auto found = [&](int32_t a, const Neighbor* nearest) { picks[a].negative = nearest->slot; };
    const auto unresolved = ShortlistScan<T>(points_, quantized_, 1).run(queries, found, 0.9, 0.95);
    rest.insert(rest.end(), unresolved.begin(), unresolved.end());
    return rest;
  }

  template <class Body>
  void each_index(int64_t count, Body body) const {
    points_.row_pool(count).run_ranges(count, points_.rows_per_task(),
                                       [&](int64_t begin, int64_t end, int) {
                                         for (int64_t i = begin; i < end; ++i) body(i);
                                       });
  }

  // Small subproblems take a thread each, and large ones all the threads in turn.
  void solve_all(std::vector<Subproblem>& parts, Picks* picks) const {
    auto is_small = [](const Subproblem& part) {
      return part.anchors.size() * part.slots.size() < 1 << 20;
    };
    const int64_t small = std::partition(parts.begin(), parts.end(), is_small) - parts.begin();
    points_.pool.run(
        small, [&](int64_t i, int) { solve(parts[i], picks, ThreadPool{}); }, 0.9, 0.9);
    ThreadPool pool = points_.pool;
    if (pool.poll) pool.poll = [&](double) { points_.pool.poll(0.9); };
    for (size_t i = small; i < parts.size(); ++i) solve(parts[i], picks, pool);
  }

  void solve(const Subproblem& part, Picks* picks, const ThreadPool& pool) const {
    const SubBatch<T> copy(points_, part);
    const Points<T> points(copy.batch, pool);
    const Buffer<Picks> found(points.anchor_count);
    part.filtered
        ? find(points, found, part.for_positives, depth_ - 1)
        : pick_from_rows(points, nullptr, points.anchor_count, kFarthest, kNearest, found, 0);
    const auto side = part.for_positives ? &Picks::positive : &Picks::negative;
    for (int64_t a = 0; a < points.anchor_count; ++a) {
      const int32_t anchor = copy.anchor_of[points.anchor_row(a)];
      if (anchor >= 0) picks[anchor].*side = copy.slots[points.row_of[found[a].*side]];
    }
  }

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
  const int depth_;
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
    HardestSearch<T>::find(points, picks, with_positives);
  } else {
    pick_from_rows(points, nullptr, points.anchor_count, positive, negative, picks, 0);
  }
  return picks;
}

}  // namespace fastmine
