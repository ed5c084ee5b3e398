// The triplet and pair rules; fastmine/backends/protocol.py gives the meanings.
#pragma once

#include <functional>
#include <variant>

#include "cpu/search/api.h"

namespace fastmine {

enum class Mining { kExtremes, kSemihard, kBand };

struct TripletRule {
  Mining mining;
  double margin;
  bool soft, swap;
  double low, high;
  Pick positive, negative;
};

struct PairRule {
  double positive_margin, margin;
  int power;
  double weight, positives_beyond, negatives_within;
};

using Rule = std::variant<TripletRule, PairRule>;

void hinge_sums(const Batch&, const Rule&, const void* anchor_weights, const LossSums&,
                const ThreadPool&);
void list_triplets(const Batch&, const TripletRule&,
                   const std::function<int64_t*(int64_t)>& allocate, const ThreadPool&);

}  // namespace fastmine
