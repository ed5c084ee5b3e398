// The importance kernels. fastmine/backends/importance.py defines them.
#pragma once

#include <cstdint>

#include "cpu/team.h"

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
  bool gram;
  double cancelled;  // a Gram sum below this share of its diagonal is redone directly
};

template <class T>
void outer_product_norms(const Team& team, const OuterProducts& problem, T* squares);

// Each factor is one matrix. `bias` may be null; `out` is count×outputs.
void linear(const Team& team, const Factor& rows, int64_t count, const Factor& weight,
            int64_t outputs, const float* bias, float* out);

template <class T>
void classifier_scores(const Team& team, const T* logits, const int64_t* targets, int64_t rows,
                       int64_t classes, T* scores);

}  // namespace fastmine
