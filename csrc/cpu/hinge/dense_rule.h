// A loss that needs whole rows of distances, and turns each into weights w = ∂cost/∂d.
#pragma once

#include "dense_gradient.h"
#include "hinge_output.h"

namespace fastmine {

struct Span {
  int64_t begin, end;
};

// What a driver asks of a rule. Its methods are called once for each block, from any thread.
template <class T>
class DenseRule {
 public:
  using Work = typename DenseGradient<T>::Work;

  // How the weight of (i, j) relates to that of (j, i). Equal weights save half of the products.
  enum Symmetry {
    kNone,
    kWholeRows,  // equal, so only the rows' gradients are taken, and doubled
    kTriangle,   // equal, and the rule weighs only j > i; the totals and gradients are doubled
  };

  DenseRule(const DistanceRows<T>& rows, const HingeOutput<T>& output)
      : rows_(rows), points_(rows.points), output_(output) {}
  virtual ~DenseRule() = default;

  // Writes the weights and the totals of the block of anchors that starts at `first`.
  virtual void weigh(int64_t first, int64_t task, Work& work) const = 0;

  // The references whose distances it reads.
  virtual Span columns(int64_t /*first*/) const { return {0, points_.ref_count}; }
  // Among how many tasks the block's work is split; `weigh` is given each one's number.
  virtual int64_t tasks(int64_t /*first*/) const { return 1; }
  virtual Symmetry symmetry() const { return kNone; }
  // Whether it also weighs distances between references, in `work.edges` or `work.positives`.
  virtual bool swaps() const { return false; }
  virtual bool uses_positive_rows() const { return false; }

 protected:
  // The slots that hold the positives of the block of anchors that starts at `first`.
  Span positive_span(int64_t first) const {
    if (points_.multi_hot()) return {0, points_.ref_count};
    const int64_t last = std::min(first + kBlockRows, points_.anchor_count) - 1;
    return {points_.anchors[first].begin, points_.anchors[last].end};
  }

  void apply_anchor_weight(int64_t anchor, T* weights) const {
    if (!output_.weighted()) return;
    const T weight = output_.weight(anchor);
    for (int64_t j = 0; j < rows_.padded_count; j += kLanes<T>)
      store(weights + j, load(weights + j) * weight);
  }

  const DistanceRows<T>& rows_;
  const Points<T>& points_;
  const HingeOutput<T>& output_;
};

}  // namespace fastmine
