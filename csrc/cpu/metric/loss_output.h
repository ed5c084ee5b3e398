// Gathers the anchors' tallies, and writes the loss and its totals for the caller.
#pragma once

#include "gradient_output.h"
#include "tally.h"

namespace fastmine {

template <class T>
class LossOutput {
 public:
  LossOutput(const Points<T>& points, const Objective& objective, const LossResult& result)
      : gradient{static_cast<T*>(result.grad), static_cast<T*>(result.ref_grad),
                 static_cast<T*>(result.grad_norms)},
        points_(points),
        reduction_(objective.reduction),
        weights_(static_cast<const T*>(objective.anchor_weights)),
        result_(result),
        costs_(per_anchor() ? points.anchor_count : 0, 0.0) {}

  bool per_anchor() const { return reduction_ == Reduction::kNone; }
  bool weighted() const { return weights_ != nullptr; }
  double weight(int64_t anchor) const {
    return weights_ ? weights_[points_.anchor_row(anchor)] : 1;
  }

  // Callers add in a fixed order, from one thread.
  void add(const Tally& tally) { total_ += tally; }
  void add_cost(int64_t anchor, double cost) {
    if (per_anchor()) costs_[points_.anchor_row(anchor)] += cost;
  }

  // Returns the factor that the reduction puts on the gradient.
  double write() const {
    const double factor =
        points_.finite ? reduction_factor(reduction_, total_.mined, total_.active) : NAN;
    T* loss = static_cast<T*>(result_.loss);
    if (!per_anchor()) *loss = total_.cost * factor;
    for (int64_t i = 0; per_anchor() && i < points_.anchor_count; ++i) loss[i] = costs_[i] * factor;
    double* totals = result_.totals;
    totals[kMined] = total_.mined;
    totals[kActive] = total_.active;
    totals[kLeftOut] = total_.left_out;
    totals[kPositiveDistance] = total_.distances[0] / std::max(1.0, total_.counts[0]);
    totals[kNegativeDistance] = total_.distances[1] / std::max(1.0, total_.counts[1]);
    totals[kSpread] = points_.spread;
    return factor;
  }

  void write_not_finite() const {
    write();
    if (gradient.rows) std::fill_n(gradient.rows, points_.anchor_count * points_.width, T(NAN));
    if (gradient.refs) std::fill_n(gradient.refs, points_.ref_count * points_.width, T(NAN));
    if (gradient.norms) std::fill_n(gradient.norms, points_.anchor_count, T(NAN));
  }

  const GradientOutput<T> gradient;

 private:
  const Points<T>& points_;
  const Reduction reduction_;
  const T* weights_;
  const LossResult result_;
  Tally total_;
  Buffer<double> costs_;
};

}  // namespace fastmine
