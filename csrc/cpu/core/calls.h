// What the primitives do alike before their kernels start.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "batch.h"

namespace fastmine {

inline void check_range(const int64_t* indices, int64_t count, int64_t lowest, int64_t limit) {
  uint64_t outside = 0;
  for (int64_t i = 0; i < count; ++i)
    outside |= (uint64_t(indices[i]) - lowest) >= uint64_t(limit - lowest);
  if (outside) throw std::out_of_range("an index is out of range");
}

inline void require_finite(bool finite) {
  if (!finite) throw std::overflow_error("the rows' squared lengths overflow float64");
}

// Calls kernel(T{}) with the working type.
template <class Kernel>
void with_type(const Batch& batch, Kernel kernel) {
  batch.storage == Storage::kFloat64 ? kernel(0.0) : kernel(0.0f);
}

// The results for non-finite input.
template <class T>
void write_not_finite(const LossSums& result, const Batch& batch) {
  std::fill_n(result.counts, kCountEntries, 0);
  std::fill_n(result.sums, kSumEntries, 0.0);
  result.sums[kCost] = result.sums[kMarginSlope] = result.sums[kSpread] = NAN;
  std::fill_n(result.slopes, result.slopes ? kSlopeEntries : 0, NAN);
  std::fill_n(result.hits, result.hits ? kHitEntries : 0, 0);
  auto spoil = [](void* values, int64_t count) {
    std::fill_n(static_cast<T*>(values), values ? count : 0, T(NAN));
  };
  spoil(result.costs, batch.row_count);
  spoil(result.grad, batch.row_count * batch.width);
  spoil(result.ref_grad, batch.ref_count * batch.width);
  spoil(result.grad_norms, batch.row_count);
}

}  // namespace fastmine
