// `softmax_sums`, a stripe of anchors at a time. This file is compiled once per instruction set.
//
// 1. The negatives' log-sum-exps come from tiles of similarities (negatives.h).
// 2. The positives are measured in doubles (positives.h), and complete the terms (terms.h).
// 3. Each side's weights are now known, and give its part of the gradient (gradients.h).
#include "api.h"

#include "cpu/core/calls.h"
#include "negatives.h"
#include "positives.h"
#include "terms.h"

namespace fastmine {
namespace {

template <class T, bool SelfPaced>
class SoftmaxSums {
 public:
  SoftmaxSums(const UnitRows<T>& rows, const SoftmaxRule& rule, const T* anchor_weights,
              const LossSums& result)
      : rows_(rows),
        rule_(rule),
        result_(result),
        anchor_weights_(anchor_weights),
        forms_(rule),
        lone_(rows.numbered && rule.form == Form::kPairs),
        origins_(rows, result.grad),
        gradients_(rows, result),
        terms_(rows.anchor_count),
        weights_(rows.anchor_count) {}

  void run() {
    const int64_t anchors = rows_.anchor_count;
    const int64_t height = stripe_height(rows_, rows_.alone || rule_.both_ways);
    for (int64_t first = 0; first < anchors; first += height)
      run_stripe(first, std::min(height, anchors - first));
    if (gradients_.of_refs) {
      each_group(rows_, find_groups(rows_, 0, anchors, true), true,
                 [&](Pairs& pairs, const Group& group) { add_gradients(pairs, group, true); });
    }
    if (sizeof(T) == 4 && gradients_.of_anchors && !holds_in_floats()) throw NeedsDouble{};
    write_totals();
  }

 private:
  using Pairs = GroupPairs<T>;
  using Stripe = Negatives<T, SelfPaced>;
  using V = Vec<double>;

  double weight_of(int64_t anchor) const {
    return anchor_weights_ ? anchor_weights_[rows_.anchor_row(anchor)] : 1;
  }

  void run_stripe(int64_t first, int64_t count) {
    Stripe negatives(rows_, rule_, first, count, origins_, gradients_);
    rounding_.cover(negatives.rounding());
    std::vector<Group> groups = find_groups(rows_, first, first + count, false);
    const Buffer<double> kept =
        gradients_.of_anchors && !lone_ ? make_room(groups, rows_.alone) : Buffer<double>();
    if (std::any_of(groups.begin(), groups.end(), [](const Group& g) { return g.mirrored; }))
      each_group(rows_, groups, false, [&](Pairs& pairs, const Group& group) {
        pairs.measure_triangle(group, forms_.sign);
      });
    each_group(rows_, groups, false,
               [&](Pairs& pairs, const Group& group) { find_terms(pairs, group, negatives); });
    if (!gradients_.of_anchors) return;
    negatives.add_gradients();
    each_group(rows_, groups, false, [&](Pairs& pairs, const Group& group) {
      for (int64_t r = 0; r < group.count; ++r)
        negatives.write_gradient(group.first + r - rows_.first_anchor);
      add_gradients(pairs, group, false);
    });
  }

  // Sets the terms of a group's anchors, and the weights of their positives and negatives.
  void find_terms(Pairs& pairs, const Group& group, Stripe& negatives) {
    const int64_t first = group.first - rows_.first_anchor;
    const bool by_pairs = rule_.form == Form::kPairs;
    LogSumExp n[kGroupRows];
    double to_only_positive[kGroupRows];
    for (int64_t r = 0; r < group.count; ++r)
      n[r] = negatives.of_anchor(first + r), terms_[first + r] = {};
    Summaries<SelfPaced> positives(forms_.logits, by_pairs ? 0 : group.count);

    pairs.each_chunk(group, [&] {
      group.mirrored ? pairs.keep(true) : pairs.measure(forms_.sign);
      if (group.kept && !group.mirrored) pairs.keep(false);
      double pieces[kMoments * kGroupRows];
      for (int64_t r = 0; r < group.count; ++r) {
        AnchorTerms& own = terms_[first + r];
        const double* t = pairs.values[r];
        int64_t found = 0;
        for (int64_t p = 0; p < pairs.count; p += kDoubles)
          found += std::popcount(bits(load(t + p) > -kInfinity<double>));
        own.positives += found;
        if (found == 1) to_only_positive[r] = forms_.sign * *std::max_element(t, t + pairs.count);
        if (!by_pairs) {
          summarize<true>(forms_.logits, t, kDoubles, ceil_div(pairs.count, kDoubles), pieces + r,
                          kGroupRows);
        } else if (!lone_) {
          forms_.add_pairs(own, n[r], t, pairs.count);
        }
      }
      if (!by_pairs) positives.merge(0, group.count, pieces, kGroupRows);
    });

    for (int64_t r = 0, anchor = first; r < group.count; ++r, ++anchor) {
      AnchorTerms& own = terms_[anchor];
      PositiveWeights<double>& w = weights_[anchor];
      own.negatives = rows_.negative_count(anchor, own.positives);
      const int sides = (own.positives > 0) + (own.negatives > 0);
      if (sides < (rule_.has_separate_sides() ? 1 : 2)) {
        own = {}, w = {};
        continue;
      }
      own.terms = by_pairs ? own.positives : 1;
      own.hit = result_.hits && own.positives == 1 && is_hit(anchor, to_only_positive[r], n[r]);
      own.to_negatives = own.negatives * (1 - rows_.centre_square) - n[r].plain;
      w = lone_      ? add_lone_positive(pairs, r, n[r], negatives)
          : by_pairs ? forms_.pair_weights(n[r])
                     : forms_.add_anchor(own, n[r], positives[r]);
      const double weight = weight_of(anchor);
      w.factor *= weight, w.flat *= weight, w.by_n *= std::fabs(weight);
      negatives.set_slope(anchor, false, n[r], weight * own.by_negatives);
    }
  }

  // Whether an anchor's only positive, of similarity s, is strictly nearer than every negative. If
  // the tiles cannot tell, the negatives are measured again, from where the nearest was seen.
  bool is_hit(int64_t anchor, double s, const LogSumExp& n) const {
    const double lead = s - rows_.centre_square - n.nearest;
    if (std::fabs(lead) > rounding_.similarity) return lead > 0;
    int32_t positive;
    rows_.positives(anchor, &positive);
    const int64_t slot = rows_.first_anchor + anchor;
    const double to_beat = rows_.similarity(slot, positive);
    for (int64_t i = 0; i < rows_.ref_count; ++i) {
      const int64_t other = (n.origin + i) % rows_.ref_count;
      if (other == positive || other == rows_.anchors[anchor].own) continue;
      if (rows_.similarity(slot, other) >= to_beat) return false;
    }
    return true;
  }

  // The terms of an anchor whose label numbers its positive. The pair's whole weight is `factor`.
  PositiveWeights<double> add_lone_positive(const Pairs& pairs, int64_t r, const LogSumExp& n,
                                            Stripe& negatives) {
    const int64_t anchor = pairs.group.first + r - rows_.first_anchor;
    AnchorTerms& own = terms_[anchor];
    const double s = pairs.values[r][0];
    own.to_positives = 1 - s;
    if (rule_.angular) {
      const auto margin =
          AngularMargin::of(s, pairs.own(r), pairs.partner(0), rows_.padded_width, rule_.angle);
      const double slope = forms_.add_pair(own, n, margin.value);
      own.slopes[kAngle] = slope * margin.by_angle;
      return {.top = s, .factor = slope * margin.by_similarity};
    }
    double slope = 0;
    own.terms += rule_.both_ways;
    // With no other anchor, the second term is 0.
    if (rule_.both_ways && rows_.anchor_count > 1) {
      const LogSumExp others = negatives.of_ref(anchor);
      slope = forms_.add_pair(own, others, s);
      negatives.set_slope(anchor, true, others,
                          weight_of(anchor) * std::exchange(own.by_negatives, 0));
    }
    return {.top = s, .factor = slope + forms_.add_pair(own, n, s)};
  }

  // A pair's weight comes from its anchor. Without references, either row of it is one.
  void add_gradients(Pairs& pairs, const Group& group, bool of_refs) {
    auto weights_of = [&](int64_t slot) { return weights_[slot - rows_.first_anchor]; };
    // For each row: how far its pairs' weights move with N, and the same times 1 − s.
    V by_n[kGroupRows], by_n_apart[kGroupRows];
    std::fill_n(by_n, group.count, V{}), std::fill_n(by_n_apart, group.count, V{});
    pairs.each_chunk(group, [&] {
      if (lone_) {
        for (int64_t i = 0; i < (of_refs ? pairs.count : group.count); ++i) {
          const auto w = weights_of(of_refs ? pairs.partners[i] : group.first + i);
          const int64_t r = of_refs ? 0 : i;
          pairs.values[r][i - r] = w.factor;
          by_n[r][0] += std::fabs(w.factor), by_n_apart[r][0] += std::fabs(w.factor) * (1 - w.top);
        }
        return pairs.add_partners();
      }
      group.kept ? pairs.keep(true) : pairs.measure(forms_.sign);
      for (int64_t p = 0; p < pairs.count; p += kDoubles) {
        PositiveWeights<V> theirs;
        for (int lane = 0; (of_refs || rows_.alone) && lane < kDoubles; ++lane) {
          const auto w = weights_of(pairs.partners[std::min(p + lane, pairs.count - 1)]);
          theirs.top[lane] = w.top, theirs.factor[lane] = w.factor, theirs.by_n[lane] = w.by_n;
          theirs.mean[lane] = w.mean, theirs.flat[lane] = w.flat;
        }
        for (int64_t r = 0; r < group.count; ++r) {
          const V t = load(pairs.values[r] + p);
          V sum{}, moves{};
          auto add = [&](const PositiveWeights<V>& w) FASTMINE_INLINE_LAMBDA {
            const auto weight = forms_.weight(t, w);
            sum += weight.value, moves += weight.by_n;
          };
          if (of_refs || rows_.alone) add(theirs);
          if (!of_refs) {
            const auto w = weights_of(group.first + r);
            add({splat(w.top), splat(w.factor), splat(w.mean), splat(w.flat), splat(w.by_n)});
          }
          store(pairs.values[r] + p, sum);
          by_n[r] += moves, by_n_apart[r] += moves * (1 - forms_.sign * vmax(t, splat(-1.0)));
        }
      }
      pairs.add_partners();
    });
    for (int64_t r = 0; r < group.count; ++r) {
      // A unit partner pulls by at most 1, and at most √(2 − 2s); Cauchy–Schwarz sums the latter.
      const double total = lane_sum(by_n[r]), apart = std::fabs(lane_sum(by_n_apart[r]));
      const double pull = rows_.normalize ? std::sqrt(total) * std::sqrt(std::min(total, 2 * apart))
                                          : total * rounding_.reach[of_refs];
      gradients_.add_positives(group.first + r, pairs.sum(r), pairs.own(r),
                               rounding_.log_sum_exp * pull);
    }
  }

  // Whether the bound on the gradients' error is small beside them. It is not if they have
  // cancelled, as they do within tight clusters.
  bool holds_in_floats() const {
    // The circle loss's α may be near 0, so its error is not relative. Each pair counts twice.
    double slopes = 0;
    for (int64_t a = 0; SelfPaced && a < rows_.anchor_count; ++a)
      slopes += std::fabs(weight_of(a) * terms_[a].by_negatives);
    const double reach = rounding_.reach[0] + rounding_.reach[1];
    const double anywhere = 2 * rule_.scale * slopes * rounding_.pace *
                            (rows_.normalize ? std::min(1.0, reach) : reach);
    return gradients_.holds_in_floats(rows_.first_anchor, rows_.slot_count, anywhere) &&
           (!gradients_.of_refs || gradients_.holds_in_floats(0, rows_.ref_count, anywhere));
  }

  void write_totals() const {
    int64_t* counts = result_.counts;
    double* sums = result_.sums;
    for (int64_t anchor = 0; anchor < rows_.anchor_count; ++anchor) {
      const AnchorTerms& own = terms_[anchor];
      counts[kMined] += own.terms, counts[kActive] += own.terms, counts[kLeftOut] += !own.terms;
      counts[kPositives] += own.positives, counts[kNegatives] += own.negatives;
      if (result_.hits) result_.hits[kJudged] += own.positives == 1, result_.hits[kHits] += own.hit;
      sums[kCost] += own.cost;
      sums[kToPositives] += own.to_positives, sums[kToNegatives] += own.to_negatives;
      for (int i = 0; result_.slopes && i < kSlopeEntries; ++i)
        result_.slopes[i] += weight_of(anchor) * own.slopes[i];
      if (result_.costs) static_cast<T*>(result_.costs)[rows_.anchor_row(anchor)] = own.cost;
    }
    sums[kSpread] = rows_.spread;
  }

  const UnitRows<T>& rows_;
  const SoftmaxRule& rule_;
  const LossSums& result_;
  const T* anchor_weights_;
  const Forms<SelfPaced> forms_;
  const bool lone_;  // whether each anchor has one positive, and a term of the form "pairs"
  const LocalOrigins<T> origins_;
  Gradients<T> gradients_;
  Buffer<AnchorTerms> terms_;
  Buffer<PositiveWeights<double>> weights_;
  Rounding rounding_;  // over the stripes so far
};

// Beyond these, floats would round the logits by too much, or leave their range.
bool suits_floats(const SoftmaxRule& rule) {
  const double offsets = std::fabs(rule.positive_offset) + std::fabs(rule.negative_offset);
  return 1e-6 < rule.scale && rule.scale <= 512 && rule.positive_scale > 1e-6 && offsets < 1e3;
}

// Weights of both signs could cancel in the sums that the bound is made from.
template <class T>
bool has_one_sign(const T* weights, int64_t count) {
  if (!weights) return true;
  const auto [least, most] = std::minmax_element(weights, weights + count);
  return *least >= 0 || *most <= 0;
}

template <class T>
void sums_in(const Batch& batch, const SoftmaxRule& rule, const T* anchor_weights,
             const LossSums& result, const ThreadPool& pool) {
  const UnitRows<T> rows(batch, pool);
  const double numbers = rule.scale + rule.positive_scale + rule.positive_offset +
                         rule.negative_offset + rule.angle + rule.positive_weight;
  if (!rows.finite || !std::isfinite(numbers)) return write_not_finite<T>(result, batch);
  const bool bounded = suits_floats(rule) && has_one_sign(anchor_weights, batch.row_count);
  if (sizeof(T) == 4 && !(rows.fits_float && bounded)) throw NeedsDouble{};
  rule.self_paced ? SoftmaxSums<T, true>(rows, rule, anchor_weights, result).run()
                  : SoftmaxSums<T, false>(rows, rule, anchor_weights, result).run();
}

}  // namespace

void softmax_sums(const Batch& batch, const SoftmaxRule& rule, const void* anchor_weights,
                  const LossSums& result, const ThreadPool& pool) {
  const bool numbered = batch.refs && !batch.ref_labels;
  if (numbered) check_range(batch.labels, batch.row_count, 0, batch.ref_count);
  if (batch.self_indices) check_range(batch.self_indices, batch.row_count, -1, batch.ref_count);
  if ((rule.angular || rule.both_ways) && !(numbered && rule.form == Form::kPairs))
    throw std::invalid_argument("this rule needs the form 'pairs' and numbered references");
  for (int64_t i = 0; rule.both_ways && i < batch.row_count; ++i) {
    if (batch.labels[i] != i || batch.self_indices)
      throw std::invalid_argument("both_ways needs anchor i's label to be i, and no self_indices");
  }
  std::fill_n(result.counts, kCountEntries, 0);
  std::fill_n(result.sums, kSumEntries, 0.0);
  std::fill_n(result.slopes, result.slopes ? kSlopeEntries : 0, 0.0);
  std::fill_n(result.hits, result.hits ? kHitEntries : 0, 0);
  with_type(batch, [&]<class T>(T) {
    sums_in(batch, rule, static_cast<const T*>(anchor_weights), result, pool);
  });
}

}  // namespace fastmine
