// The forms of SoftmaxRule: from an anchor's log-sum-exps to its cost, and that cost's slopes.
#pragma once

#include "api.h"
#include "cpu/core/point.h"
#include "log_sum_exp.h"

namespace fastmine {

// One anchor's part of the results.
struct AnchorTerms {
  double cost = 0, slopes[kSlopeEntries] = {};
  double by_negatives = 0;  // ∂cost/∂N
  double to_positives = 0, to_negatives = 0;
  int64_t terms = 0, positives = 0, negatives = 0;
  bool hit = false;  // whether it has one positive, which is nearer than every negative
};

// A positive's ∂cost/∂s is factor·(e − mean)·α − flat. Here e = 2^x is its share beside the `top`
// level, or in the form "pairs" the sigmoid of −x. Its slope by N is at most by_n·e·α in size.
template <class V>
struct PositiveWeights {
  V top{}, factor{}, mean{}, flat{}, by_n{};
};

// softplus(x), and its slope.
inline Cost<double> softplus(double x) { return triplet_cost(x, true); }

// The sigmoid of x·ln 2, and e = 2^−|x|.
FASTMINE_INLINE std::pair<Vec<double>, Vec<double>> sigmoid2(Vec<double> x) {
  const Vec<double> e = exp2_nonpositive(vmin(x, -x));
  return {(x > 0 ? splat(1.0) : e) / (1 + e), e};
}

template <bool SelfPaced>
class Forms {
 public:
  explicit Forms(const SoftmaxRule& rule)
      : rule(rule),
        sign(rule.form == Form::kJoint || rule.has_separate_sides() ? -1 : 1),
        logits{rule.form == Form::kSeparate ? rule.positive_scale : rule.scale,
               -sign * rule.positive_offset, 2 - rule.positive_offset} {}

  // Adds the term softplus(N − zₚ) of a lone positive with similarity s, and returns ∂term/∂s.
  double add_pair(AnchorTerms& own, const LogSumExp& n, double s) const {
    const auto [cost, slope, active] = softplus(n.value - rule.scale * (s - rule.positive_offset));
    add_pair_sums(own, cost, slope, slope * (n.mean_level - (s - rule.positive_offset)));
    return -rule.scale * slope;
  }

  // Adds those terms for a run of similarities that ends in a whole vector.
  void add_pairs(AnchorTerms& own, const LogSumExp& n, const double* s, int64_t count) const {
    using V = Vec<double>;
    const double top = level_of(n), level = n.mean_level + rule.positive_offset;
    V costs{}, slopes{}, by_scale{}, distances{};
    for (int64_t p = 0; p < count; p += kDoubles) {
      const auto present = load(s + p) > -kInfinity<double>;
      const V value = present ? load(s + p) : splat(1.0);
      const V x = present ? (top - value) * logits.rate() : splat(-kInfinity<double>);
      const auto [slope, e] = sigmoid2(x);
      costs += fma(vmax(x, V{}), splat(std::numbers::ln2), log1p_unit(e));
      slopes += slope, by_scale += slope * (level - value), distances += 1 - value;
    }
    add_pair_sums(own, lane_sum(costs), lane_sum(slopes), lane_sum(by_scale));
    own.to_positives += lane_sum(distances);
  }

  PositiveWeights<double> pair_weights(const LogSumExp& n) const {
    return {.top = level_of(n), .factor = -rule.scale, .by_n = rule.scale};
  }

  // The other forms, from the log-sum-exp `p` of the positives' sign·zₚ.
  PositiveWeights<double> add_anchor(AnchorTerms& own, const LogSumExp& n,
                                     const LogSumExp& p) const {
    const double scale = rule.scale, count = own.positives;
    own.to_positives = count - sign * p.plain;
    if (rule.form == Form::kSeparate) {
      auto add_side = [&](const LogSumExp& side, double own_scale, Slope entry) {
        const auto [cost, slope, active] = softplus(side.value);
        own.cost += cost / own_scale;
        own.slopes[entry] = (slope * side.mean_level - cost / own_scale) / own_scale;
        return slope;
      };
      own.slopes[kNegativeOffset] = -add_side(n, scale, kScale);
      own.slopes[kPositiveOffset] = add_side(p, logits.scale, kPositiveScale);
      own.by_negatives = -own.slopes[kNegativeOffset] / scale;
      return {.top = p.top, .factor = -own.slopes[kPositiveOffset] / p.sum};
    }
    if (rule.form == Form::kProxy) {
      const Cost<double> push = softplus(n.value), pull = softplus(p.value);
      const double pull_slope = rule.positive_weight * pull.slope;
      own.cost = push.value + rule.positive_weight * pull.value, own.by_negatives = push.slope;
      own.slopes[kScale] = push.slope * n.mean_level + pull_slope * p.mean_level;
      own.slopes[kPositiveOffset] = pull_slope * scale;
      own.slopes[kNegativeOffset] = -push.slope * scale;
      return {.top = p.top, .factor = -pull_slope * scale / p.sum};
    }
    const auto [cost, slope, active] = softplus(n.value - sign * p.value);
    own.cost = cost, own.by_negatives = slope;
    own.slopes[kScale] = slope * (n.mean_level - sign * p.mean_level);
    own.slopes[kPositiveOffset] = slope * scale * p.mean_weight;
    own.slopes[kNegativeOffset] = -slope * scale * n.mean_weight;
    const double share = slope * scale / p.sum;
    if (rule.form == Form::kJoint) return {.top = p.top, .factor = -share, .by_n = share};
    // "mean" adds LSEₚ(zₚ) − meanₚ zₚ. Written so, that and its slopes are exactly 0 for one
    // positive.
    own.cost += scale * (p.top - p.plain / count) + std::log(p.sum);
    own.slopes[kScale] += p.mean_level - (p.plain / count + logits.base());
    return {p.top, (1 - slope) * scale / p.sum, p.sum / count, slope * scale / count, share};
  }

  struct Weight {
    Vec<double> value, by_n;
  };

  // ∂cost/∂s, given t = sign·s.
  FASTMINE_INLINE Weight weight(Vec<double> t, const PositiveWeights<Vec<double>>& w) const {
    const auto vectors = logits.template in<double>();
    const Vec<double> x = vectors.power(vectors.level(t), w.top), none{};
    const Vec<double> e =
        rule.form == Form::kPairs ? sigmoid2(-x).first : exp2_nonpositive(vmin(x, none));
    const auto present = t > -kInfinity<double>;
    return {present ? w.factor * (e - w.mean) * vectors.weight(t) - w.flat : none,
            present ? w.by_n * e * vectors.weight(t) : none};
  }

  const SoftmaxRule& rule;
  const double sign;
  const Logits<SelfPaced> logits;  // of the positives

 private:
  // The similarity at which zₚ = N.
  double level_of(const LogSumExp& n) const { return n.value / rule.scale + rule.positive_offset; }

  void add_pair_sums(AnchorTerms& own, double cost, double slope, double by_scale) const {
    own.cost += cost, own.by_negatives += slope, own.slopes[kScale] += by_scale;
    own.slopes[kPositiveOffset] += rule.scale * slope;
    own.slopes[kNegativeOffset] -= rule.scale * slope;
  }
};

// What ArcFace's margin makes of the similarity s of two unit rows, and its slopes by s and by m.
struct AngularMargin {
  double value, by_similarity, by_angle;

  static AngularMargin of(double s, const double* u, const double* v, int64_t width, double m) {
    const double cos_m = std::cos(m), sin_m = std::sin(m);
    if (s < -cos_m) return {s - m * sin_m, 1, -sin_m - m * cos_m};
    // Near either pole 1 − s² cancels, and the distance from that pole does not. Rows that differ
    // only by the rounding of their normalisation are on the pole.
    const double pole = s > 0 ? 1 : -1;
    const double gap =
        std::fabs(s) < 0.5
            ? 2 - 2 * pole * s
            : sum_squares(
                  width, [&](int64_t i, int64_t) { return load(u + i) - pole * load(v + i); });
    const double sine = gap < 1e-28 ? 0 : std::sqrt(gap * (1 - gap / 4));
    return {s * cos_m - sine * sin_m, cos_m + (sine > 0 ? s / sine * sin_m : 0),
            -s * sin_m - sine * cos_m};
  }
};

}  // namespace fastmine
