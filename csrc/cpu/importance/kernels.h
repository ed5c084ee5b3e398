// The importance kernels. fastmine/backends/importance.py defines them.
#pragma once

#include <cstdint>

#include "common/row_math.h"
#include "cpu/core/thread_pool.h"

namespace fastmine {

// A matrix for each sample and group, in any layout: entry (t, d) lies positions[t] + features[d]
// past the matrix's start. That is how a convolution's patches are read without being unfolded.
struct Factor {
  const void* data;
  int64_t sample_stride, group_stride;
  const int64_t* positions;
  const int64_t* features;
  int64_t width;  // how many features
};

struct OuterProducts {
  Factor inputs, grads;
  int64_t samples, groups, length;  // length: how many positions
  bool gram, biased;
  double cancelled;  // a Gram sum below this share of its diagonal is redone directly
};

template <class T>
void add_outer_product_norms(const ThreadPool& pool, const OuterProducts& problem, T* squares);

// A normalisation layer whose tensors are (samples, length, channels) in one run of memory.
struct Normalisation {
  int64_t samples, length, channels;
  int64_t groups;  // of channels, standardised over all positions; 0 standardises each position
  bool centred, biased;
  double eps;
};

template <class T>
void add_scale_norms(const ThreadPool& pool, const Normalisation& layer, const T* inputs,
                     const T* grads, T* squares);

// Scores are doubles for doubles, and otherwise floats.
void classifier_scores(const ThreadPool& pool, Storage storage, const void* logits,
                       const int64_t* targets, int64_t rows, int64_t classes, void* scores);

}  // namespace fastmine
