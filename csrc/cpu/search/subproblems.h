// Small searches of their own, for anchors that the integer filter could not narrow down.
//
// The filter fails in tight clusters, whose rows round to nearly the same integers. But there many
// anchors have the same few candidates. Taken apart from the rest of the batch, those are quick to
// search, and if they all lie close together they are rounded much more finely.
#pragma once

#include <vector>

#include "shortlists.h"

namespace fastmine {

// Some anchors, and the references among which their positives, or their negatives, are picked.
struct Subproblem {
  std::vector<int32_t> anchors, slots;
  bool for_positives;
  bool filtered;  // whether the filter may do better on these rows alone
};

// Fewer anchors than this do not repay a subproblem.
constexpr int64_t kLeastSubproblem = 24;

// A subproblem for each class with many of these anchors, which are taken off the list.
inline void split_by_class(const Relations& relations, std::vector<int32_t>& anchors,
                           std::vector<Subproblem>& subproblems) {
  std::vector<int32_t> rest;
  for (auto first = anchors.begin(), last = first; first != anchors.end(); first = last) {
    const Relations::Anchor own = relations.anchors[*first];
    while (last != anchors.end() && relations.anchors[*last].begin == own.begin) ++last;
    const int64_t size = own.end - own.begin;
    if (last - first < kLeastSubproblem || size == relations.ref_count) {
      rest.insert(rest.end(), first, last);
      continue;
    }
    subproblems.push_back({{first, last}, std::vector<int32_t>(size), true, true});
    std::iota(subproblems.back().slots.begin(), subproblems.back().slots.end(), own.begin);
  }
  anchors = std::move(rest);
}

// The queries that lie around one of them, the pivot p. If anchor a's nearest negative is within rₐ
// of it, then by the triangle inequality it is within |a − p| + rₐ of the pivot.
struct Cluster {
  int32_t pivot;
  std::vector<Query> members;
  double reach = 0;       // the largest of those sums, in quantized units
  bool one_class = true;  // whether the members have the same negatives
};

// Takes a cluster off the list.
inline Cluster take_cluster(const Relations& relations, const Quantized& quantized,
                            std::vector<Query>& queries) {
  constexpr double kNear = Quantized::kRadius / 16;
  auto length = [](double half_square) { return std::sqrt(2 * (half_square + 1)); };
  const int32_t* half_squares = quantized.half_squares + relations.first_anchor;
  const Query pivot = queries[queries.size() / 2];
  const Relations::Anchor first = relations.anchors[pivot.anchor];
  Cluster cluster{pivot.anchor, {}};
  std::erase_if(queries, [&](Query query) {
    const int32_t half = half_squares[query.anchor] + half_squares[pivot.anchor] -
                         quantized.product(query.anchor, pivot.anchor);
    if (half > kNear * kNear / 2 || length(query.limit) > length(pivot.limit) + kNear) return false;
    cluster.members.push_back(query);
    cluster.reach = std::max(cluster.reach, length(half) + length(query.limit));
    const auto [begin, end, own] = relations.anchors[query.anchor];
    cluster.one_class &=
        begin == first.begin && end == first.end && (own < 0 || (begin <= own && own < end));
    return true;
  });
  return cluster;
}

// The references within a cluster's reach, less those that are positives of all its members.
inline std::vector<int32_t> slots_in_reach(const Relations& relations, const Quantized& quantized,
                                           const Cluster& cluster) {
  const Relations::Anchor pivot = relations.anchors[cluster.pivot];
  const int32_t pivot_half = quantized.half_squares[relations.first_anchor + cluster.pivot];
  const int32_t most = std::min(cluster.reach * cluster.reach / 2, double(INT32_MAX));
  const int32_t* rows[kTileRows];
  std::fill_n(rows, kTileRows, quantized.anchor(cluster.pivot));
  std::vector<int32_t> slots;
  for (int64_t first = 0; first < relations.ref_count; first += kFilterPanel) {
    FilterTile tile;
    quantized.products(rows, first, tile);
    for (int v = 0; v < kFilterVectors; ++v) {
      const Ints half = load(quantized.half_squares + first + v * kInts) + pivot_half - tile[0][v];
      each_bit(bits(half <= most), [&](int lane) {
        const int32_t slot = first + v * kInts + lane;
        const bool positive = cluster.one_class && pivot.begin <= slot && slot < pivot.end;
        if (slot < relations.ref_count && !positive) slots.push_back(slot);
      });
    }
  }
  return slots;
}

// From afar, all the members of a class see its negatives in nearly one order. With n the pivot's
// nearest, |a − j|² − |a − n|² = |p − j|² − |p − n|² − 2(a − p)·(j − n), which rules out most j.
template <class T>
void drop_outranked(const Points<T>& points, const Cluster& cluster, std::vector<int32_t>& slots) {
  auto square = [&](int64_t a, int64_t b) {
    return squared_distance<double>(points[a], points[b], points.width);
  };
  const int64_t pivot = points.first_anchor + cluster.pivot;
  double radius = 0;
  for (Query member : cluster.members)
    radius = std::max(radius, std::sqrt(square(pivot, points.first_anchor + member.anchor)));
  std::vector<double> squares;
  for (int32_t slot : slots) squares.push_back(square(pivot, slot));
  const int64_t best = std::min_element(squares.begin(), squares.end()) - squares.begin();
  std::vector<int32_t> kept;
  for (size_t j = 0; j < slots.size(); ++j) {
    const double most = squares[best] + 2 * radius * std::sqrt(square(slots[j], slots[best]));
    if (squares[j] <= most * (1 + 1e-9)) kept.push_back(slots[j]);  // with room for rounding
  }
  slots = std::move(kept);
}

// A subproblem for each large cluster of these queries, which are taken off the list.
template <class T>
void split_by_cluster(const Points<T>& points, const Quantized& quantized,
                      std::vector<Query>& queries, std::vector<Subproblem>& subproblems) {
  // In pairs of a whole row: what it costs to prepare a row, and to try to rule one out.
  constexpr double kRowCost = 200, kDropCost = 30;
  std::vector<Query> rest;
  // A try takes a pass over the queries, so only a few may fail.
  for (int failures = 0;
       failures < 8 + std::ssize(subproblems) && std::ssize(queries) >= kLeastSubproblem;) {
    const Cluster cluster = take_cluster(points, quantized, queries);
    const double count = cluster.members.size(), whole_rows = count * points.ref_count;
    if (count >= kLeastSubproblem) {
      Subproblem part{.anchors = {},
                      .slots = slots_in_reach(points, quantized, cluster),
                      .for_positives = false,
                      .filtered = cluster.reach < Quantized::kRadius / 4};
      if (!part.filtered && cluster.one_class && 4 * kDropCost * part.slots.size() < whole_rows)
        drop_outranked(points, cluster, part.slots);
      const double size = part.slots.size();
      if (count * size * (part.filtered ? 0.25 : 1) + kRowCost * (count + size) < whole_rows) {
        for (Query member : cluster.members) part.anchors.push_back(member.anchor);
        subproblems.push_back(std::move(part));
        continue;
      }
    }
    rest.insert(rest.end(), cluster.members.begin(), cluster.members.end());
    ++failures;
  }
  queries.insert(queries.end(), rest.begin(), rest.end());
}

// A subproblem's rows, copied into a batch. The references keep the caller's order, for ties.
template <class T>
class SubBatch {
 public:
  SubBatch(const Points<T>& points, const Subproblem& part) : slots(part.slots) {
    auto in_order = [&](int32_t a, int32_t b) { return points.row_of[a] < points.row_of[b]; };
    std::sort(slots.begin(), slots.end(), in_order);
    for (int32_t anchor : part.anchors) {
      const int32_t own = points.anchors[anchor].own;
      const auto at =
          own < 0 ? slots.end() : std::lower_bound(slots.begin(), slots.end(), own, in_order);
      own_rows_.push_back(at != slots.end() && *at == own ? at - slots.begin() : -1);
    }
    // Symmetry halves the work, so it is worth searching for up to as many anchors again.
    const bool alone = points.alone && part.filtered && 2 * part.anchors.size() >= slots.size() &&
                       !std::count(own_rows_.begin(), own_rows_.end(), -1);
    const int64_t refs = slots.size(), width = points.width;
    const int64_t first_anchor = alone ? 0 : refs, anchors = alone ? refs : part.anchors.size();
    values_ = Buffer<T>((first_anchor + anchors) * width);
    labels_ = Buffer<int64_t>(first_anchor + anchors);
    anchor_of.assign(anchors, -1);
    for (size_t a = 0; a < part.anchors.size(); ++a)
      anchor_of[alone ? own_rows_[a] : a] = part.anchors[a];
    for (int64_t row = 0; row < first_anchor + anchors; ++row) {
      const int64_t slot = row < refs ? slots[row] : points.first_anchor + anchor_of[row - refs];
      std::copy_n(points[slot].x, width, values_ + row * width);
      if (points.labelled()) labels_[row] = points.class_label(slot);
    }
    batch = {.storage = sizeof(T) == 8 ? Storage::kFloat64 : Storage::kFloat32,
             .rows = values_ + first_anchor * width,
             .refs = alone ? nullptr : values_.data(),
             .row_count = anchors,
             .ref_count = refs,
             .width = width,
             .labels = points.labelled() ? labels_ + first_anchor : nullptr,
             .ref_labels = points.labelled() && !alone ? labels_.data() : nullptr,
             .label_words = 0,
             .self_indices = alone ? nullptr : own_rows_.data(),
             .listed = nullptr,
             .listed_count = -1,
             .metric = points.metric,
             .normalize = points.normalize};
  }

  Batch batch;
  std::vector<int32_t> slots;      // in the whole batch, of each reference
  std::vector<int32_t> anchor_of;  // in the whole batch, of each row; −1 if it is not wanted

 private:
  Buffer<T> values_;
  Buffer<int64_t> labels_;
  std::vector<int64_t> own_rows_;
};

}  // namespace fastmine
