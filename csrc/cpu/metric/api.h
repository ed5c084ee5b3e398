// The primitives of fastmine/backends/protocol.py, on raw pointers. That file gives the meanings.
#pragma once

#include <cstdint>
#include <functional>

#include "common/row_math.h"
#include "cpu/team.h"

namespace fastmine {

struct Batch {
  Storage
      storage;  // of the rows. Every other `void*` of a call is to doubles for doubles, else floats
  const void* rows;
  const void* refs;  // null if the rows are their own references
  int64_t row_count, ref_count, width;
  const int64_t* labels;  // or null
  const int64_t* ref_labels;
  int64_t label_words;  // 0 for class numbers, else the length of a bit set
  const int64_t* self_indices;
  const int64_t* listed;
  int64_t listed_count;  // −1 if nothing is listed
  Metric metric;
  bool normalize;
};

// The numbering is that of fastmine/backends/native.py.
enum class Mining : int { kHard, kSemihard, kBand, kPairs };

struct TripletRule {
  double margin;
  bool soft, swap;
  double low, high;
};

struct PairRule {
  double positive_margin, negative_margin;
  int power;
  double weight, positives_beyond, negatives_within;
};

struct Objective {
  Mining mining;
  TripletRule triplets;  // unless mining is kPairs
  PairRule pairs;
  Reduction reduction;
  const void* anchor_weights;  // or null
};

struct LossResult {
  void* loss;
  double* totals;
  void* grad;  // this and the rest may be null
  void* ref_grad;
  void* grad_norms;
};

struct Pick {
  bool farthest;
  double low, high;
  bool semihard;
};

// Thrown for floats whose squares leave float's range; the caller tries again with doubles.
struct NeedsDouble {};

void loss(const Batch&, const Objective&, const LossResult&, const Team&);
void extremes(const Batch&, Pick positive, Pick negative, int64_t* picks, const Team&);
void list_triplets(const Batch&, Mining, const TripletRule&,
                   const std::function<int64_t*(int64_t)>& allocate, const Team&);
void nearest(const Batch&, int64_t k, void* distances, int64_t* indices, const Team&);
void distances(const Batch&, void* matrix, const Team&);
void distances_gradient(const Batch&, const void* matrix, const void* upstream, void* grad,
                        void* ref_grad, const Team&);

}  // namespace fastmine
