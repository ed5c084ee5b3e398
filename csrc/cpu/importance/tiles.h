// A tile of the product of two matrices, left·rightᵀ, built in registers.
//
// The left one is read where it lies, through offset tables. The right one is packed, a panel of
// its rows at a time.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd.h"

namespace fastmine {

constexpr int kTileRows = kRegisters == 32 ? 8 : 6;
template <class T>
constexpr int64_t kPanel = 2 * kLanes<T>;

template <class T, int Vectors>
using Tile = std::array<std::array<Vec<T>, Vectors>, kTileRows>;

// Entry (i, k) is data[rows[i] + columns[k]].
template <class T>
struct Matrix {
  const T* data;
  const int64_t *rows, *columns;
  int64_t height, depth;

  Matrix transposed() const { return {data, columns, rows, depth, height}; }
};

inline bool consecutive(const int64_t* offsets, int64_t count) {
  int64_t gaps = 0;
  for (int64_t i = 0; i < count; ++i) gaps |= offsets[i] - offsets[0] - i;
  return gaps == 0;
}

// panel[k][i] = m(first + i, k), and 0 past the last row.
template <class T, int Vectors>
void pack(const Matrix<T>& m, int64_t first, T* __restrict panel) {
  constexpr int64_t width = Vectors * kLanes<T>;
  const int64_t count = std::min(width, m.height - first);
  const int64_t* rows = m.rows + first;
  if (count == width && consecutive(rows, width)) {
    for (int64_t k = 0; k < m.depth; ++k) {
      std::memcpy(panel + k * width, m.data + rows[0] + m.columns[k], width * sizeof(T));
    }
    return;
  }
  if (count < width) std::fill_n(panel, m.depth * width, T{0});
  // Four rows at a time: more of them could share one cache set and evict each other.
  for (int64_t start = 0; start < m.depth; start += 128) {
    const int64_t end = std::min(m.depth, start + 128);
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      const T *a = m.data + rows[i], *b = m.data + rows[i + 1];
      const T *c = m.data + rows[i + 2], *d = m.data + rows[i + 3];
      for (int64_t k = start; k < end; ++k) {
        const int64_t at = m.columns[k];
        store(panel + k * width + i, Vec<T, 4>{a[at], b[at], c[at], d[at]});
      }
    }
    for (; i < count; ++i) {
      for (int64_t k = start; k < end; ++k) panel[k * width + i] = m.data[rows[i] + m.columns[k]];
    }
  }
}

// Rows first … first + kTileRows of m, times a panel. Rows past the end repeat the last one.
template <class T, int Vectors>
FASTMINE_INLINE Tile<T, Vectors> multiply(const Matrix<T>& m, int64_t first, const T* panel) {
  const T* rows[kTileRows];
  Tile<T, Vectors> tile;
  FASTMINE_UNROLL for (int i = 0; i < kTileRows; ++i) {
    rows[i] = m.data + m.rows[std::min(first + i, m.height - 1)];
    FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) tile[i][v] = Vec<T>{};
  }
  for (int64_t k = 0; k < m.depth; ++k, panel += Vectors * kLanes<T>) {
    const int64_t at = m.columns[k];
    FASTMINE_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const Vec<T> x = splat(rows[i][at]);
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
        tile[i][v] = fma(x, load(panel + v * kLanes<T>), tile[i][v]);
      }
    }
  }
  return tile;
}

}  // namespace fastmine
