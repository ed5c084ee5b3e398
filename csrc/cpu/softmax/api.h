// `softmax_sums` of fastmine/backends/protocol.py, on raw pointers. That file gives the meanings.
#pragma once

#include "cpu/core/batch.h"

namespace fastmine {

enum class Form { kPairs, kMean, kJoint, kSeparate, kProxy };

struct SoftmaxRule {
  Form form;
  double scale, positive_scale, positive_offset, negative_offset;
  bool angular;
  double angle;
  bool self_paced, both_ways;
  double positive_weight = 1;

  // Whether the positives and the negatives have a cost each, which needs nothing of the other.
  bool has_separate_sides() const { return form == Form::kSeparate || form == Form::kProxy; }
};

// Also throws NeedsDouble if the gradient cancelled too far for the bound on floats' error.
void softmax_sums(const Batch&, const SoftmaxRule&, const void* anchor_weights, const LossSums&,
                  const ThreadPool&);

}  // namespace fastmine
