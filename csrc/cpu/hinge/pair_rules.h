// The pair rule on whole rows of distances.
#pragma once

#include "dense_rule.h"
#include "pair_costs.h"

namespace fastmine {

// Each anchor's pairs with every reference.
template <class T>
class AllPairs : public DenseRule<T> {
 public:
  using Rule = DenseRule<T>;

  AllPairs(const DistanceRows<T>& rows, const HingeOutput<T>& output, const PairRule& rule)
      : Rule(rows, output), costs_(rule), only_positives_(rule.negatives_within == -INFINITY) {}

  Span columns(int64_t first) const override {
    return only_positives_ ? this->positive_span(first) : Rule::columns(first);
  }

  typename Rule::Symmetry symmetry() const override {
    return this->points_.alone && !this->output_.weighted() ? Rule::kWholeRows : Rule::kNone;
  }

  void weigh(int64_t first, int64_t, typename Rule::Work& work) const override {
    AnchorRow<T> row(this->rows_);
    Buffer<T> positive_weights(row.length + kLanes<T>);
    if (only_positives_) work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      T* weights = work.anchors.weights(r);
      row.split(first + r, work.anchors.distances(r), [&] {
        Totals& totals = work.totals[r];
        if (!only_positives_) totals = costs_.add_run(false, row.to_negatives, row.length, weights);
        totals += costs_.add_run(true, row.to_positives, row.positives, positive_weights);
        row.scatter_positives(positive_weights, weights);
      });
      this->apply_anchor_weight(first + r, weights);
    }
  }

 protected:
  const PairCosts<T> costs_;
  const bool only_positives_;
};

// Each anchor's pairs with the slots after its own: the rest of its class, and then negatives.
template <class T>
class UpperTrianglePairs : public AllPairs<T> {
 public:
  using Rule = DenseRule<T>;
  using AllPairs<T>::AllPairs;

  static bool applies(const Points<T>& points, const HingeOutput<T>& output) {
    return points.alone && !output.per_anchor() && !points.multi_hot();
  }

  Span columns(int64_t first) const override { return {first, AllPairs<T>::columns(first).end}; }
  typename Rule::Symmetry symmetry() const override { return Rule::kTriangle; }

  void weigh(int64_t first, int64_t, typename Rule::Work& work) const override {
    work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      auto add_run = [&](bool positive, int64_t begin, int64_t end) {
        if (begin == end) return;
        work.totals[r] += this->costs_.add_run(positive, work.anchors.distances(r) + begin,
                                               end - begin, work.anchors.weights(r) + begin);
      };
      const int64_t class_end = this->points_.anchors[first + r].end;
      add_run(true, first + r + 1, class_end);
      if (!this->only_positives_) add_run(false, class_end, this->points_.ref_count);
    }
  }
};

}  // namespace fastmine
