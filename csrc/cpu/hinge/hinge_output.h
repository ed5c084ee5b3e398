// Gathers the anchors' totals, and writes them for the caller.
#pragma once

#include "cpu/distances/gradient_output.h"
#include "totals.h"

namespace fastmine {

template <class T>
class HingeOutput {
 public:
  HingeOutput(const Points<T>& points, const void* anchor_weights, const LossSums& result)
      : gradient{static_cast<T*>(result.grad), static_cast<T*>(result.ref_grad),
                 static_cast<T*>(result.grad_norms)},
        points_(points),
        weights_(static_cast<const T*>(anchor_weights)),
        result_(result),
        costs_(per_anchor() ? points.anchor_count : 0, 0.0) {}

  bool per_anchor() const { return result_.costs != nullptr; }
  bool weighted() const { return weights_ != nullptr; }
  double weight(int64_t anchor) const {
    return weights_ ? weights_[points_.anchor_row(anchor)] : 1;
  }

  // Callers add in a fixed order, from one thread. They have weighted the margin's slope.
  void add(const Totals& totals) { totals_ += totals; }
  void add_cost(int64_t anchor, double cost) {
    if (per_anchor()) costs_[points_.anchor_row(anchor)] += cost;
  }
  // The same for one anchor's totals, whose slope is not weighted yet.
  void add_anchor(int64_t anchor, Totals totals, int times = 1) {
    totals.margin_slope *= weight(anchor);
    for (int i = 0; i < times; ++i) add(totals);
    add_cost(anchor, totals.cost);
  }

  void write() const {
    if (per_anchor()) std::copy_n(costs_.data(), points_.anchor_count, costs());
    result_.counts[kMined] = totals_.mined;
    result_.counts[kActive] = totals_.active;
    result_.counts[kLeftOut] = totals_.left_out;
    result_.counts[kPositives] = totals_.counts[0];
    result_.counts[kNegatives] = totals_.counts[1];
    result_.sums[kCost] = totals_.cost;
    result_.sums[kMarginSlope] = totals_.margin_slope;
    result_.sums[kToPositives] = totals_.distances[0];
    result_.sums[kToNegatives] = totals_.distances[1];
    result_.sums[kSpread] = points_.spread;
  }

  const GradientOutput<T> gradient;

 private:
  T* costs() const { return static_cast<T*>(result_.costs); }

  const Points<T>& points_;
  const T* weights_;
  const LossSums result_;
  Totals totals_;
  Buffer<double> costs_;
};

}  // namespace fastmine
