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
    Stripe negatives(rows_, rule_, first, count, gradients_);
    std::vector<Group> groups = find_groups(rows_, first, first + count, false);
    const Buffer<double> kept =
        gradients_.of_anchors && !lone_ ? make_room(groups) : Buffer<double>();
    similarity_error_ = negatives.similarity_error();
    each_group(rows_, groups, false,
               [&](Pairs& pairs, const Group& group) { find_terms(pairs, group, negatives); });
    if (!gradients_.of_anchors) return;
    negatives.add_gradients();
    each_group(rows_, groups, false, [&](Pairs& pairs, const Group& group) {
      for (int64_t r = 0; r < group.count; ++r)
        negatives.write_gradient(group.first + r - rows_.first_anchor);
      add_gradients(pairs, group, false);
    });
    for (bool side : {false, true}) reach_[side] = std::max(reach_[side], negatives.reach(side));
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
      pairs.measure(forms_.sign);
      if (group.kept) pairs.keep(false);
      double pieces[kMoments * kGroupRows];
      for (int64_t r = 0; r < group.count; ++r) {
        AnchorTerms& own = terms_[first + r];
        const double* t = pairs.values[r];
        const int64_t found = pairs.count - std::count(t, t + pairs.count, -kInfinity<double>);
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
      w.factor *= weight, w.flat *= weight;
      negatives.set_slope(anchor, false, n[r], weight * own.by_negatives);
    }
  }

  // Whether an anchor's only positive, of similarity s, is strictly nearer than every negative. If
  // the tiles cannot tell, the negatives are measured again, from where the nearest was seen.
  bool is_hit(int64_t anchor, double s, const LogSumExp& n) const {
    const double lead = s - rows_.centre_square - n.nearest;
    if (std::fabs(lead) > similarity_error_) return lead > 0;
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
      return {.factor = slope * margin.by_similarity};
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
    return {.factor = slope + forms_.add_pair(own, n, s)};
  }

  // A pair's weight comes from its anchor. Without references, either row of it is one.
  void add_gradients(Pairs& pairs, const Group& group, bool of_refs) {
    auto weights_of = [&](int64_t slot) { return weights_[slot - rows_.first_anchor]; };
    pairs.each_chunk(group, [&] {
      if (lone_) {
        for (int64_t i = 0; i < (of_refs ? pairs.count : group.count); ++i) {
          (of_refs ? pairs.values[0][i] : pairs.values[i][0]) =
              weights_of(of_refs ? pairs.partners[i] : group.first + i).factor;
        }
        return pairs.add_partners();
      }
      group.kept ? pairs.keep(true) : pairs.measure(forms_.sign);
      for (int64_t p = 0; p < pairs.count; p += kDoubles) {
        PositiveWeights<V> theirs;
        for (int lane = 0; (of_refs || rows_.alone) && lane < kDoubles; ++lane) {
          const auto w = weights_of(pairs.partners[std::min(p + lane, pairs.count - 1)]);
          theirs.top[lane] = w.top, theirs.factor[lane] = w.factor;
          theirs.mean[lane] = w.mean, theirs.flat[lane] = w.flat;
        }
        for (int64_t r = 0; r < group.count; ++r) {
          const V t = load(pairs.values[r] + p);
          V sum = of_refs || rows_.alone ? forms_.weight(t, theirs) : V{};
          if (!of_refs) {
            const auto w = weights_of(group.first + r);
            sum += forms_.weight(t, {splat(w.top), splat(w.factor), splat(w.mean), splat(w.flat)});
          }
          store(pairs.values[r] + p, sum);
        }
      }
      pairs.add_partners();
    });
    for (int64_t r = 0; r < group.count; ++r)
      gradients_.add_positives(group.first + r, pairs.sum(r), pairs.own(r));
  }

  // The negatives' part of a gradient is a sum of centred rows, each rounded, with weights whose
  // logits were rounded too. If the sum has cancelled, as within a tight cluster that is not the
  // whole batch, those errors may be all that is left.
  bool holds_in_floats() const {
    // The offset c·y of a centred unit row is −|y|² ÷ 2, give or take a constant.
    const double longest = std::max(reach_[0], reach_[1]);
    const double similarity = rows_.normalize ? longest * longest : reach_[0] * reach_[1];
    const double logits = std::min(rule_.scale * (1 + SelfPaced) * similarity, 500.0);
    auto rounding = [&](bool of_anchors) {
      const double reach = reach_[!of_anchors] + rows_.normalize * reach_[of_anchors];
      return 1.5e-7 * reach * (1 + logits / 16);
    };
    return gradients_.holds_in_floats(rows_.first_anchor, rows_.slot_count, rounding(true)) &&
           (!gradients_.of_refs || gradients_.holds_in_floats(0, rows_.ref_count, rounding(false)));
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
  Gradients<T> gradients_;
  Buffer<AnchorTerms> terms_;
  Buffer<PositiveWeights<double>> weights_;
  double similarity_error_ = 0;  // in the present stripe
  double reach_[2] = {};         // the longest centred reference, and anchor
};

// Beyond these, floats would round the logits by too much, or leave their range.
bool suits_floats(const SoftmaxRule& rule) {
  const double offsets = std::fabs(rule.positive_offset) + std::fabs(rule.negative_offset);
  return 1e-6 < rule.scale && rule.scale <= 512 && rule.positive_scale > 1e-6 && offsets < 1e3;
}

template <class T>
void sums_in(const Batch& batch, const SoftmaxRule& rule, const T* anchor_weights,
             const LossSums& result, const ThreadPool& pool) {
  const UnitRows<T> rows(batch, pool);
  const double numbers = rule.scale + rule.positive_scale + rule.positive_offset +
                         rule.negative_offset + rule.angle + rule.positive_weight;
  if (!rows.finite || !std::isfinite(numbers)) return write_not_finite<T>(result, batch);
  if (sizeof(T) == 4 && !(rows.fits_float && suits_floats(rule))) throw NeedsDouble{};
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
