// The caller's own triplets or pairs, when they are so many that whole rows of distances pay.
#pragma once

#include "pair_costs.h"
#include "triplet_rules.h"

namespace fastmine {

// A list, grouped by anchor.
class ListByAnchor {
 public:
  explicit ListByAnchor(const Batch& batch)
      : count_(batch.listed_count),
        starts_(batch.row_count + 1, 0),
        others_(batch.listed + count_) {
    const int64_t *anchors = batch.listed, *end = anchors + count_;
    if (std::is_sorted(anchors, end)) {  // as a miner's list is
      for (int64_t a = 1; a <= batch.row_count; ++a)
        starts_[a] = std::lower_bound(anchors + starts_[a - 1], end, a) - anchors;
      return;
    }
    others_ = sorted_ = Buffer<int64_t>(2 * count_);
    for (int64_t i = 0; i < count_; ++i) ++starts_[anchors[i]];
    std::partial_sum(starts_ + 0, starts_ + batch.row_count + 1, starts_ + 0);
    for (int64_t i = 0; i < count_; ++i) {
      const Item item = listed_item(batch, i);
      const int64_t place = --starts_[item.anchor];
      sorted_[place] = item.first, sorted_[count_ + place] = item.last;
    }
  }

  // Calls add(item, the anchor's distances, its weights, its totals) for each item of a block.
  template <class Work, class Add>
  FASTMINE_INLINE void weigh(int64_t first, Work& work, Add add) const {
    work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      const auto* distances = work.anchors.distances(r);
      auto* weights = work.anchors.weights(r);
      Totals totals;
      for (int64_t i = starts_[first + r]; i < starts_[first + r + 1]; ++i) {
        add(Item{first + r, others_[i], others_[count_ + i]}, distances, weights, totals);
      }
      work.totals[r] = totals;
    }
  }

 private:
  const int64_t count_;
  Buffer<int64_t> starts_, sorted_;
  const int64_t* others_;  // the list's second and third columns, in the anchors' order
};

template <class T>
class ListedTriplets : public DenseTripletRule<T> {
 public:
  ListedTriplets(const DistanceRows<T>& rows, const HingeOutput<T>& output, const TripletRule& rule,
                 const Batch& batch)
      : DenseTripletRule<T>(rows, output, rule), list_(batch) {}

  void weigh(int64_t first, int64_t, typename DenseRule<T>::Work& work) const override {
    list_.weigh(first, work, [&](Item item, const T* d, T* weights, Totals& totals) {
      this->add_triplet(item, d[item.first], d[item.last], weights, totals, work);
    });
  }

 private:
  const ListByAnchor list_;
};

template <class T>
class ListedPairs : public DenseRule<T> {
 public:
  ListedPairs(const DistanceRows<T>& rows, const HingeOutput<T>& output, const PairRule& rule,
              const Batch& batch)
      : DenseRule<T>(rows, output), costs_(rule), list_(batch) {}

  void weigh(int64_t first, int64_t, typename DenseRule<T>::Work& work) const override {
    list_.weigh(first, work, [&](Item item, const T* d, T* weights, Totals& totals) {
      const T slope = costs_.add_one(item.last, d[item.first], totals);
      weights[item.first] += this->output_.weight(item.anchor) * slope;
    });
  }

 private:
  const PairCosts<T> costs_;
  const ListByAnchor list_;
};

}  // namespace fastmine
