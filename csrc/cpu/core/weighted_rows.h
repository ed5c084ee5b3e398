// The matrix product that turns weights into gradients.
#pragma once

#include <algorithm>

#include "tile.h"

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

// A matrix of weights, which may be read either way round.
template <class T>
struct Weights {
  const T* data;
  int64_t targets, target_step, sources, source_step;
};

// Calls finish(t, i, sum) with each vector, at column i, of Σₖ weights[t, k]·sources[k]. The rows'
// width is a whole number of vectors. Before each tile, prefetch(t, i, vectors) may fetch ahead.
template <class T, class Prefetch, class Finish>
FASTMINE_INLINE void each_weighted_sum(Weights<T> weights, Strided<const T> sources, int64_t width,
                                       Prefetch prefetch, Finish finish) {
  for (int64_t i = 0; i < width; i += kTileVectors * kLanes<T>) {
    with_count<kTileVectors>((width - i) / kLanes<T>, [&](auto vectors) FASTMINE_INLINE_LAMBDA {
      constexpr int kVectors = vectors;
      for (int64_t t = 0; t < weights.targets; t += kTileRows) {
        prefetch(t, i, vectors);
        const T* lines[kTileRows];
        FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          lines[r] = weights.data + std::min(t + r, weights.targets - 1) * weights.target_step;
        }
        Vec<T> sums[kTileRows][kVectors];
        accumulate_tile(sums, lines, weights.source_step, sources.data + i, sources.stride, 0,
                        weights.sources, MultiplyAdd{});
        FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
          if (t + r >= weights.targets) break;
          FASTMINE_UNROLL for (int v = 0; v < kVectors; ++v) {
            finish(t + r, i + v * kLanes<T>, sums[r][v]);
          }
        }
      }
    });
  }
}

// Writes those sums to `out`, or adds them to it.
template <class T>
__attribute__((noinline)) void weighted_rows(Strided<T> out, bool add, Weights<T> weights,
                                             Strided<T> sources, int64_t width) {
  // The processor does not foresee a walk down a column of long rows.
  auto fetch = [=](int64_t t, int64_t i, auto vectors) FASTMINE_INLINE_LAMBDA {
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      prefetch_vectors<vectors>(out.data, (t + r) * out.stride + i);
      prefetch_vectors<vectors>(sources.data, (t + r) * sources.stride + i + vectors * kLanes<T>);
    }
  };
  auto write = [=](int64_t t, int64_t i, Vec<T> sum) FASTMINE_INLINE_LAMBDA {
    store(out[t] + i, add ? load(out[t] + i) + sum : sum);
  };
  each_weighted_sum<T>(weights, {sources.data, sources.stride}, width, fetch, write);
}

}  // namespace fastmine
