// What the primitives take and give, on raw pointers; see fastmine/backends/protocol.py.
#pragma once

#include <cstdint>

#include "common/row_math.h"
#include "thread_pool.h"

namespace fastmine {

// `storage` is the type of the rows. Every other `void*` of a call is to the working type.
struct Batch {
  Storage storage;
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
  const void* beyond = nullptr;  // only for `nearest`
};

// The entries of a result's `slopes`.
enum Slope { kScale, kPositiveScale, kPositiveOffset, kNegativeOffset, kAngle, kSlopeEntries };

// And of its `hits`: the anchors that have one positive, and those whose nearest it is.
enum HitEntry { kJudged, kHits, kHitEntries };

struct LossSums {
  int64_t* counts;
  double* sums;
  void* costs;  // this and the rest are null unless they are wanted
  void* grad;
  void* ref_grad;
  void* grad_norms;
  double* slopes = nullptr;
  int64_t* hits = nullptr;
};

// Thrown for floats whose squares leave float's range; the caller tries again with doubles.
struct NeedsDouble {};

}  // namespace fastmine
