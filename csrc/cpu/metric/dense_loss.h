// Losses that need whole rows of distances: a block of rows is computed, a rule turns each row
// into weights, and the block's gradient is taken before the next block overwrites it.
#pragma once

#include "dense_gradient.h"
#include "matrix.h"
#include "matrix_gradient.h"
#include "sparse_loss.h"
#include "triplet_rows.h"

namespace fastmine {

template <class T>
class DenseLoss {
 public:
  DenseLoss(const Batch& batch, const Points<T>& points, const Objective& objective,
            LossOutput<T>& output)
      : batch_(batch),
        points_(points),
        objective_(objective),
        output_(output),
        rows_(points),
        pair_costs_(objective.pairs),
        listed_(batch.listed_count >= 0),
        swaps_(!listed_ && objective.mining == Mining::kBand && objective.triplets.swap),
        symmetric_(!listed_ && objective.mining == Mining::kPairs && points.alone &&
                   !output.weighted()),
        triangular_(symmetric_ && !output.per_anchor() && !points.multi_hot()) {}

  void run() {
    if (listed_) group_listed();
    const int64_t count = points_.anchor_count;
    // Where the whole matrix is no larger than a few copies of the rows, it is kept: its symmetry
    // then halves the products, both for the distances and for the gradient.
    const bool keeps_matrix = points_.alone && !triangular_ && !objective_.triplets.swap &&
                              count > kBlockRows && count <= 2 * points_.width;
    if (!keeps_matrix) {
      DenseGradient<T> gradient(rows_, output_.gradient, !symmetric_ || triangular_);
      run_blocks(gradient, nullptr, nullptr);
      return gradient.write(output_.write() * (symmetric_ ? 2 : 1));
    }
    Buffer<T> matrix(count * count), weights(count * count);
    write_matrix(rows_, matrix.data());
    DenseGradient<T> no_gradient(rows_, {}, false);
    run_blocks(no_gradient, matrix, weights);
    const double factor = output_.write();
    if (output_.gradient.rows)
      write_matrix_gradient(rows_, {matrix, weights, false}, output_.gradient, factor);
  }

 private:
  using Work = typename DenseGradient<T>::Work;
  using Span = std::pair<int64_t, int64_t>;

  // Given a whole matrix, this reads the distances there, and writes out all the weights.
  void run_blocks(DenseGradient<T>& gradient, const T* matrix, T* weights) {
    // With a swap, a block of anchors is a task for each block of references that it needs.
    const int64_t blocks = ceil_div(points_.anchor_count, kBlockRows), columns = points_.ref_count;
    Buffer<int64_t> first_task(blocks + 1, 0);
    for (int64_t b = 0; b < blocks; ++b) {
      const auto [begin, end] = positive_span(b * kBlockRows);
      first_task[b + 1] =
          first_task[b] + (swaps_ ? std::max<int64_t>(1, ceil_div(end - begin, kBlockRows)) : 1);
    }
    auto fill = [&](int64_t task, Work& work) {
      const int64_t block =
          std::upper_bound(first_task + 0, first_task + blocks, task) - first_task - 1;
      const int64_t first = block * kBlockRows,
                    count = std::min(kBlockRows, points_.anchor_count - first);
      const auto [begin, end] =
          !listed_ && !matrix && only_positives() ? positive_span(first) : Span{0, columns};
      work.anchors.reset(points_.first_anchor + first, count, triangular_ ? first : begin, end);
      matrix ? work.anchors.copy_distances(matrix + first * columns)
             : work.anchors.compute_distances();
      fill_weights(first, task - first_task[block], work);
      for (int64_t r = 0; weights && r < count; ++r) {
        std::copy_n(work.anchors.weights(r), columns, weights + (first + r) * columns);
      }
    };
    auto done = [&](const Work& work) {
      for (int64_t r = 0; r < work.anchors.count; ++r) {
        for (int order = 0; order < (triangular_ ? 2 : 1); ++order) output_.add(work.tallies[r]);
        output_.add_cost(work.anchors.first - points_.first_anchor + r, work.tallies[r].cost);
      }
    };
    gradient.run(first_task[blocks], swaps_ ? 2 : 1, fill, done);
  }

  // `part` numbers the tasks of the block that starts at `first`.
  void fill_weights(int64_t first, int64_t part, Work& work) const {
    std::fill_n(work.tallies, work.anchors.count, Tally{});
    if (listed_) return fill_listed(first, work);
    if (triangular_) return fill_later_pairs(first, work);
    if (objective_.mining == Mining::kPairs) return fill_pairs(first, work);
    if (swaps_) prepare_rivals(first, part, *work.positives);
    fill_triplets(first, part == 0, work);
  }

  bool only_positives() const {
    return objective_.mining == Mining::kPairs &&
           objective_.pairs.negatives_within == -kInfinity<double>;
  }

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

  void fill_pairs(int64_t first, Work& work) const {
    AnchorRow<T> row(rows_);
    Buffer<T> positive_weights(row.length + kLanes<T>);
    if (only_positives()) work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      T* weights = work.anchors.weights(r);
      row.visit(first + r, work.anchors.distances(r), [&] {
        Tally& tally = work.tallies[r];
        if (!only_positives())
          tally = pair_costs_.add_run(false, row.to_negatives, row.length, weights);
        tally += pair_costs_.add_run(true, row.to_positives.data(), row.positives,
                                     positive_weights.data());
        row.scatter_positives(positive_weights, weights);
      });
      apply_anchor_weight(first + r, weights);
    }
  }

  // The pairs of each anchor with the slots after its own: first its positives, then negatives.
  void fill_later_pairs(int64_t first, Work& work) const {
    work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      auto add_run = [&](bool positive, int64_t begin, int64_t end) {
        if (begin == end) return;
        work.tallies[r] += pair_costs_.add_run(positive, work.anchors.distances(r) + begin,
                                               end - begin, work.anchors.weights(r) + begin);
      };
      const int64_t class_end = points_.anchors[first + r].end;
      add_run(true, first + r + 1, class_end);
      if (!only_positives()) add_run(false, class_end, points_.ref_count);
    }
  }

  void prepare_rivals(int64_t first_anchor, int64_t number, WeightBlock<T>& rivals) const {
    const auto [begin, end] = positive_span(first_anchor);
    const int64_t first = begin + number * kBlockRows;
    rivals.reset(first, std::min(kBlockRows, end - first), 0, points_.ref_count);
    rivals.compute_distances();
    rivals.clear_weights();
  }

  void fill_triplets(int64_t first, bool count_left_out, Work& work) const {
    const TripletRule& rule = objective_.triplets;
    AnchorRow<T> row(rows_);
    TripletRows<T> triplets(row, rule);
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      T* weights = work.anchors.weights(r);
      Tally& tally = work.tallies[r];
      row.visit(first + r, work.anchors.distances(r), [&] {
        const bool complete = row.positives && row.negatives;
        if (complete && objective_.mining == Mining::kBand && !rule.soft && !rule.swap) {
          tally = triplets.band(weights);
          return apply_anchor_weight(row.anchor, weights);
        }
        std::fill_n(weights, row.length, T(0));
        if (!complete) {
          tally.left_out = count_left_out;
        } else if (objective_.mining == Mining::kSemihard) {
          tally = add_semihard(row, triplets.semihard_negatives(), weights, work);
        } else {
          visit_band(row, triplets, weights, tally, work);
        }
      });
    }
  }

  Tally add_semihard(const AnchorRow<T>& row, const int32_t* negatives, T* weights,
                     Work& work) const {
    Tally tally;
    for (int64_t p = 0; p < row.positives; ++p) {
      add_triplet({row.anchor, row.positive_slots[p], negatives[p]}, row.to_positives[p],
                  row.to_negatives[negatives[p]], weights, tally, work);
    }
    return tally;
  }

  void visit_band(const AnchorRow<T>& row, const TripletRows<T>& triplets, T* weights, Tally& tally,
                  Work& work) const {
    Team::check_in();
    const T weight = output_.weight(row.anchor);
    for (int64_t p = 0; p < row.positives; ++p) {
      if (!work.positives) {
        tally += triplets.template visit_band<true, false>(p, weight, weights, nullptr, nullptr);
        continue;
      }
      const int64_t r = row.positive_slots[p] - work.positives->first;
      if (r < 0 || r >= work.positives->count) continue;
      T *rivals = work.positives->distances(r), *rival_weights = work.positives->weights(r);
      tally += objective_.triplets.soft ? triplets.template visit_band<true, true>(
                                              p, weight, weights, rivals, rival_weights)
                                        : triplets.template visit_band<false, true>(
                                              p, weight, weights, rivals, rival_weights);
    }
  }

  FASTMINE_INLINE void add_triplet(Item item, double to_positive, double to_negative, T* weights,
                                   Tally& tally, Work& work) const {
    const TripletRule& rule = objective_.triplets;
    double rival = to_negative;
    if (rule.swap) {
      // Both by the same arithmetic, so that a tie is seen as one.
      to_negative = points_.distance(points_.first_anchor + item.anchor, item.last);
      to_positive = points_.distance(points_.first_anchor + item.anchor, item.first);
      rival = std::min(to_negative, points_.distance(item.first, item.last));
    }
    const double slope =
        output_.weight(item.anchor) * tally.add_triplet(rule, to_positive, to_negative, rival);
    weights[item.first] += slope;
    if (rival == to_negative) {
      weights[item.last] -= slope;
    } else if (slope != 0) {
      work.edges.push_back({int32_t(item.first), int32_t(item.last),
                            -slope * distance_slope(rival, points_.metric)});
    }
  }

  // A miner's list is already in the anchors' order; any other is put in it.
  void group_listed() {
    const int64_t count = batch_.listed_count, anchors = points_.anchor_count;
    const int64_t* listed = batch_.listed;
    listed_starts_ = Buffer<int64_t>(anchors + 1, 0);
    partners_ = listed + count;
    if (std::is_sorted(listed, listed + count)) {
      for (int64_t a = 1; a <= anchors; ++a) {
        listed_starts_[a] =
            std::lower_bound(listed + listed_starts_[a - 1], listed + count, a) - listed;
      }
      return;
    }
    partners_ = sorted_partners_ = Buffer<int64_t>(2 * count);
    for (int64_t i = 0; i < count; ++i) ++listed_starts_[listed[i]];
    std::partial_sum(listed_starts_ + 0, listed_starts_ + anchors + 1, listed_starts_ + 0);
    for (int64_t i = 0; i < count; ++i) {
      const Item item = listed_item(batch_, i);
      const int64_t place = --listed_starts_[item.anchor];
      sorted_partners_[place] = item.first, sorted_partners_[count + place] = item.last;
    }
  }

  void fill_listed(int64_t first, Work& work) const {
    work.anchors.clear_weights();
    for (int64_t r = 0; r < work.anchors.count; ++r) {
      const int64_t anchor = first + r;
      const T* d = work.anchors.distances(r);
      T* weights = work.anchors.weights(r);
      Tally tally;
      for (int64_t i = listed_starts_[anchor]; i < listed_starts_[anchor + 1]; ++i) {
        const int64_t one = partners_[i], last = partners_[batch_.listed_count + i];
        if (objective_.mining == Mining::kPairs) {
          weights[one] += output_.weight(anchor) * pair_costs_.add_one(last, d[one], tally);
        } else {
          add_triplet({anchor, one, last}, d[one], d[last], weights, tally, work);
        }
      }
      work.tallies[r] = tally;
    }
  }

  const Batch& batch_;
  const Points<T>& points_;
  const Objective& objective_;
  LossOutput<T>& output_;
  const DistanceRows<T> rows_;
  const PairCosts<T> pair_costs_;
  const bool listed_, swaps_;
  // Each pair counts in both orders. Where both weigh the same, half the work is done and doubled:
  // a triangle of the matrix, or else the pulls on its rows alone.
  const bool symmetric_, triangular_;
  Buffer<int64_t> listed_starts_;      // by anchor
  const int64_t* partners_ = nullptr;  // the list's other two columns, in the anchors' order
  Buffer<int64_t> sorted_partners_;
};

}  // namespace fastmine
