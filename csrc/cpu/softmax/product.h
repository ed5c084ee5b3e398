// The matrix product that turns weights into gradients.
#pragma once

#include <algorithm>

#include "cpu/core/tile.h"

namespace fastmine {

template <class T>
struct Strided {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};

template <int Vectors, class T>
FASTMINE_INLINE void prefetch_vectors(const T* from, int64_t ahead) {
  FASTMINE_UNROLL for (int byte = 0; byte < Vectors * kVectorBytes; byte += 64)
      prefetch(from, ahead + byte / sizeof(T));
}

// out[t] = Σₖ weights[t·target_step + k·source_step]·sources[k], added to out[t] if `add`. The
// rows' width is a whole number of vectors.
template <class T>
__attribute__((noinline)) void weighted_rows(Strided<T> out, int64_t targets, bool add,
                                             const T* weights, int64_t target_step,
                                             int64_t source_step, Strided<T> sources,
                                             int64_t source_count, int64_t width) {
  for (int64_t i = 0; i < width; i += kTileVectors * kLanes<T>) {
    with_count<kTileVectors>((width - i) / kLanes<T>, [&](auto vectors) FASTMINE_INLINE_LAMBDA {
      constexpr int kVectors = vectors;
      for (int64_t t = 0; t < targets; t += kTileRows) {
        const T* lines[kTileRows];
        FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          lines[r] = weights + std::min(t + r, targets - 1) * target_step;
          // The processor does not foresee a walk down a column of long rows.
          prefetch_vectors<kVectors>(out.data, (t + r) * out.stride + i);
          prefetch_vectors<kVectors>(sources.data,
                                     (t + r) * sources.stride + i + kVectors * kLanes<T>);
        }
        Vec<T> sums[kTileRows][kVectors];
        accumulate_tile(sums, lines, source_step, sources.data + i, sources.stride, 0, source_count,
                        MultiplyAdd{});
        FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          if (t + r >= targets) break;
          FASTMINE_UNROLL for (int v = 0; v < kVectors; ++v) {
            T* to = out[t + r] + i + v * kLanes<T>;
            store(to, add ? load(to) + sums[r][v] : sums[r][v]);
          }
        }
      }
    });
  }
}

}  // namespace fastmine
