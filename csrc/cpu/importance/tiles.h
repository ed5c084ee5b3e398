// A tile of the product of two matrices, left·rightᵀ, built in registers.
//
// The left one is read where it lies, through offset tables. The right one is packed, a panel of
// its rows at a time.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/core/tile.h"

namespace fastmine {

constexpr int kLeftRows = kRegisters == 32 ? 8 : 6;
template <class T>
constexpr int64_t kPanel = 2 * kLanes<T>;

template <class T, int Vectors>
using Tile = std::array<std::array<Vec<T>, Vectors>, kLeftRows>;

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

// Entries (first + i, start + k) for a vector's worth of each, where the columns are neighbours.
template <class T>
FASTMINE_INLINE void pack_square(const Matrix<T>& m, int64_t first, int64_t start, int64_t columns,
                                 T* lines, int64_t width) {
  Vec<T> square[kLanes<T>];
  const T* corner = m.data + m.columns[start];
  FASTMINE_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    square[i] = first + i < m.height ? load_first(corner + m.rows[first + i], columns) : Vec<T>{};
  }
  transpose(square, std::make_integer_sequence<int, kLanes<T>>{});
  FASTMINE_UNROLL for (int k = 0; k < kLanes<T>; ++k) {
    if (k < columns) store(lines + k * width, square[k]);
  }
}

// panel[k][i] = m(first + i, k), and 0 past the last row.
template <class T, int Vectors>
void pack(const Matrix<T>& m, int64_t first, T* __restrict panel) {
  constexpr int64_t lanes = kLanes<T>, width = Vectors * lanes;
  const int64_t count = std::min(width, m.height - first);
  const int64_t* rows = m.rows + first;
  if (consecutive(rows, count)) {
    for (int64_t k = 0; k < m.depth; ++k) {
      const T* line = m.data + rows[0] + m.columns[k];
      FASTMINE_UNROLL for (int64_t at = 0; at < width; at += lanes) {
        store(panel + k * width + at, at < count ? load_first(line + at, count - at) : Vec<T>{});
      }
    }
    return;
  }
  for (int64_t at = 0; at < width; at += lanes) {
    each_vector<lanes>(m.depth, [&](int64_t start, int64_t columns) {
      T* lines = panel + start * width + at;
      if (consecutive(m.columns + start, columns)) {
        return pack_square(m, first + at, start, columns, lines, width);
      }
      for (int64_t k = 0; k < columns; ++k) {
        const T* column = m.data + m.columns[start + k];
        store(lines + k * width, Vec<T>{});
        for (int64_t i = 0; i < std::min(lanes, count - at); ++i) {
          lines[k * width + i] = column[rows[at + i]];
        }
      }
    });
  }
}

// Rows first … first + kLeftRows of m, times a panel. Rows past the end repeat the last one.
template <class T, int Vectors>
FASTMINE_INLINE Tile<T, Vectors> multiply(const Matrix<T>& m, int64_t first, const T* panel) {
  const T* rows[kLeftRows];
  Tile<T, Vectors> tile;
  FASTMINE_UNROLL for (int i = 0; i < kLeftRows; ++i) {
    rows[i] = m.data + m.rows[std::min(first + i, m.height - 1)];
    FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) tile[i][v] = Vec<T>{};
  }
  for (int64_t k = 0; k < m.depth; ++k, panel += Vectors * kLanes<T>) {
    const int64_t at = m.columns[k];
    FASTMINE_UNROLL for (int i = 0; i < kLeftRows; ++i) {
      const Vec<T> x = splat(rows[i][at]);
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
        tile[i][v] = fma(x, load(panel + v * kLanes<T>), tile[i][v]);
      }
    }
  }
  return tile;
}

}  // namespace fastmine
