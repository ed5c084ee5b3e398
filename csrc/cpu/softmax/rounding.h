// Bounds on what rounding in T can do to the negatives' part of the results.
//
// They are for the worst case, in which every rounding is as large as it can be and has the same
// sign, to first order in the roundoff ε. A sum in which each term passes through at most n
// roundings is within n·ε of the sum of its terms' sizes.
#pragma once

#include "cpu/core/exponential.h"
#include "unit_rows.h"

namespace fastmine {

// A gradient is kept only if its bound is within this share of its norm. Roundings mostly cancel
// each other, which leaves real errors hundreds of times smaller.
constexpr double kWorstError = 0.02;
// But a sum of equal rows rounds the same way again and again, so its bound counts this many times.
constexpr double kRepeatedRounding = 12;

// How many additions in a row make a similarity, and a tile's sums of weights or of rows.
struct Chains {
  int64_t similarity, tile, tiles;  // and how many tiles' sums are then added
};

struct Rounding {
  double reach[2] = {};     // the longest centred reference, and anchor
  double similarity = 0;    // absolute
  double pace = 0;          // absolute, of the circle loss's α
  double log_sum_exp = 0;   // absolute
  double weight = 0;        // relative, apart from α
  double weighted_sum = 0;  // relative to the total length of its terms
  double dropped = 0;       // the weights of one row that count as 0, in units of the largest

  template <class T>
  static Rounding of(const UnitRows<T>& rows, const SoftmaxRule& rule, Chains chains,
                     double ref_reach, double anchor_reach) {
    constexpr double kEpsilon = kRoundoff<T>;
    // The most that |yᵤ·yᵥ|, |c·yᵤ| + |c·yᵥ| and |u·v| can be. For unit rows, 2c·y = 1 − c·c − y·y.
    const double product = ref_reach * anchor_reach;
    const double offsets = std::min(
        std::sqrt(rows.centre_square) * (ref_reach + anchor_reach),
        std::fabs(1 - rows.centre_square) + ref_reach * ref_reach + anchor_reach * anchor_reach);
    const double largest = rows.normalize ? 1 : product;
    // A term is rounded in each row, in its chain, and as the chains are added to the offsets. The
    // last part is for the doubles that all were made from.
    const int64_t count = ceil_div(rows.width, chains.similarity);
    const double similarity =
        kEpsilon * ((chains.similarity + count + 3) * product + (count + 2) * offsets) +
        kRoundoff<double> * 4 * (rows.width + 4) * largest;
    // A logit's distance from the top takes three more roundings. A self-paced level is about
    // s² − offset², in five roundings.
    const double shifted = largest + std::fabs(rule.negative_offset);
    const double level = rule.self_paced
                             ? 2 * largest * similarity + kEpsilon * 8 * shifted * shifted
                             : similarity + kEpsilon * 6 * (product + offsets);
    constexpr int kPower = 8, kLastSteps = 16;  // roundings in 2^x, and in finishing a gradient
    const double logit = rule.scale * level + kEpsilon * kPower;
    const double log_sum_exp = logit + kEpsilon * chains.tile;
    const int64_t projection = std::min(rows.width / kLanes<T>, 2 * kChain);
    return {.reach = {ref_reach, anchor_reach},
            .similarity = similarity,
            .pace = rule.self_paced * (similarity + kEpsilon * 2 * shifted),
            .log_sum_exp = log_sum_exp,
            // A weight is e^(z − N)·∂L/∂N, and the second factor grows no faster than e^N.
            .weight = logit + log_sum_exp,
            .weighted_sum = kEpsilon * (chains.tile + chains.tiles + projection + kLastSteps),
            .dropped = 4 * rows.slot_count * std::exp2(double{kLeastPower<T>})};
  }

  // Widens the bounds to hold for another stripe too.
  void cover(const Rounding& other) {
    for (int side : {0, 1}) reach[side] = std::max(reach[side], other.reach[side]);
    for (auto bound : {&Rounding::similarity, &Rounding::pace, &Rounding::log_sum_exp,
                       &Rounding::weight, &Rounding::weighted_sum, &Rounding::dropped})
      this->*bound = std::max(this->*bound, other.*bound);
  }
};

}  // namespace fastmine
