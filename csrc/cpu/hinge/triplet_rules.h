// The triplet rules on whole rows of distances.
#pragma once

#include "dense_rule.h"
#include "sparse_loss.h"
#include "triplet_rows.h"

namespace fastmine {

template <class T>
class DenseTripletRule : public DenseRule<T> {
 public:
  using Work = typename DenseRule<T>::Work;

  DenseTripletRule(const DistanceRows<T>& rows, const HingeOutput<T>& output,
                   const TripletRule& rule)
      : DenseRule<T>(rows, output), rule_(rule) {}

  bool swaps() const override { return rule_.swap; }

 protected:
  // Calls body(row, triplets, weights, totals) for each of the block's anchors that has a triplet.
  // The body writes all of that anchor's weights.
  template <class Body>
  void each_anchor(int64_t first, int64_t task, Work& work, Body body) const {
    AnchorRow<T> row(this->rows_);
    TripletRows<T> triplets(row, rule_);
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      T* weights = work.anchors.weights(r);
      row.split(first + r, work.anchors.distances(r), [&] {
        if (row.positives && row.negatives) return body(row, triplets, weights, work.totals[r]);
        std::fill_n(weights, row.length, T(0));
        work.totals[r].left_out = task == 0;
      });
    }
  }

  FASTMINE_INLINE void add_triplet(Item item, double to_positive, double to_negative, T* weights,
                                   Totals& totals, Work& work) const {
    const Points<T>& points = this->points_;
    double nearer = to_negative;
    if (rule_.swap) {
      // All by the same arithmetic, so that a tie is seen as one.
      to_negative = points.distance(points.first_anchor + item.anchor, item.last);
      to_positive = points.distance(points.first_anchor + item.anchor, item.first);
      nearer = std::min(to_negative, points.distance(item.first, item.last));
    }
    const double slope = this->output_.weight(item.anchor) *
                         totals.add_triplet(rule_, to_positive, to_negative, nearer);
    weights[item.first] += slope;
    if (nearer == to_negative) {
      weights[item.last] -= slope;
    } else if (slope != 0) {
      work.edges.push_back({int32_t(item.first), int32_t(item.last),
                            -slope * distance_slope(nearer, points.metric)});
    }
  }

  const TripletRule rule_;
};

template <class T>
class SemihardTriplets : public DenseTripletRule<T> {
 public:
  using DenseTripletRule<T>::DenseTripletRule;

  void weigh(int64_t first, int64_t task, typename DenseRule<T>::Work& work) const override {
    auto add_anchor = [&](const AnchorRow<T>& row, TripletRows<T>& triplets, T* weights,
                          Totals& totals) {
      std::fill_n(weights, row.length, T(0));
      const int32_t* negatives = triplets.semihard_negatives();
      Totals own;  // a local, so that it can stay in registers
      for (int64_t p = 0; p < row.positives; ++p) {
        this->add_triplet({row.anchor, row.positive_slots[p], negatives[p]}, row.to_positives[p],
                          row.to_negatives[negatives[p]], weights, own, work);
      }
      totals = own;
    };
    this->each_anchor(first, task, work, add_anchor);
  }
};

// A band's plain hinge, whose triplets are counted by rank.
template <class T>
class CountedBand : public DenseTripletRule<T> {
 public:
  using DenseTripletRule<T>::DenseTripletRule;

  static bool applies(const TripletRule& rule) { return !rule.soft && !rule.swap; }

  void weigh(int64_t first, int64_t task, typename DenseRule<T>::Work& work) const override {
    auto add_anchor = [&](const AnchorRow<T>& row, TripletRows<T>& triplets, T* weights,
                          Totals& totals) {
      totals = triplets.band(weights);
      this->apply_anchor_weight(row.anchor, weights);
    };
    this->each_anchor(first, task, work, add_anchor);
  }
};

// A band with a soft or swapped cost, which differs for every triplet. A swap reads the positives'
// own rows of distances, so a block of anchors is then a task for each block of its positives.
template <class T>
class EnumeratedBand : public DenseTripletRule<T> {
 public:
  using DenseTripletRule<T>::DenseTripletRule;

  bool uses_positive_rows() const override { return this->swaps(); }

  int64_t tasks(int64_t first) const override {
    const auto [begin, end] = this->positive_span(first);
    return this->swaps() ? std::max<int64_t>(1, ceil_div(end - begin, kBlockRows)) : 1;
  }

  void weigh(int64_t first, int64_t task, typename DenseRule<T>::Work& work) const override {
    if (work.positives) compute_positive_rows(first, task, *work.positives);
    auto add_anchor = [&](const AnchorRow<T>& row, TripletRows<T>& triplets, T* weights,
                          Totals& totals) {
      ThreadPool::stop_if_asked();
      std::fill_n(weights, row.length, T(0));
      const T weight = this->output_.weight(row.anchor);
      for (int64_t p = 0; p < row.positives; ++p) {
        if (!work.positives) {
          totals += triplets.template enumerate_band<true, false>(p, weight, weights, {});
          continue;
        }
        const int64_t r = row.positive_slots[p] - work.positives->first;
        if (r < 0 || r >= work.positives->count) continue;
        const PositiveRow<T> own{work.positives->distances(r), work.positives->weights(r)};
        totals += this->rule_.soft
                      ? triplets.template enumerate_band<true, true>(p, weight, weights, own)
                      : triplets.template enumerate_band<false, true>(p, weight, weights, own);
      }
    };
    this->each_anchor(first, task, work, add_anchor);
  }

 private:
  void compute_positive_rows(int64_t first_anchor, int64_t task, WeightBlock<T>& block) const {
    const auto [begin, end] = this->positive_span(first_anchor);
    const int64_t first = begin + task * kBlockRows;
    block.reset(first, std::min(kBlockRows, end - first), 0, this->points_.ref_count);
    block.compute_distances();
    block.clear_weights();
  }
};

}  // namespace fastmine
