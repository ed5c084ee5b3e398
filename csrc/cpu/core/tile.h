// The register tile that every matrix product here is made of, and the panels that feed it.
#pragma once

#include <utility>

#include "simd.h"

#if defined(__clang__)
#define FASTMINE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FASTMINE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Mask<Element<V>>{__VA_ARGS__})
#endif

namespace fastmine {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

// For each k in [begin, end): sums[r][v] = step(sums[r][v], rows[r][k·row_step], vector v of the
// panel's line k). The sums stay in registers throughout.
template <int Vectors, class T, class Sum, class Step>
FASTMINE_INLINE void accumulate_tile(Sum (&sums)[kTileRows][Vectors], const T* const* rows,
                                     int64_t row_step, const T* panel, int64_t panel_step,
                                     int64_t begin, int64_t end, Step step) {
  const T* row[kTileRows];
  FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
    row[r] = rows[r];
    FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Sum{};
  }
  int64_t k = begin;
  do {
    Vec<T> line[Vectors];
    FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
      line[v] = load(panel + k * panel_step + v * kLanes<T>);
    }
    FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const Vec<T> entry = splat(row[r][k * row_step]);
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
          step(sums[r][v], entry, line[v]);
    }
  } while (++k < end);
}

// Calls body(count) with a count from 1 to Most that the compiler knows.
template <int Most, class Body>
FASTMINE_INLINE void with_count(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Swaps rows and columns of a square of vectors, by interleaving halves log₂(lanes) times.
template <class V, int Lanes, int... Lane>
FASTMINE_INLINE void transpose(V (&square)[Lanes], std::integer_sequence<int, Lane...>) {
  FASTMINE_UNROLL for (int round = 1; round < Lanes; round *= 2) {
    V next[Lanes];
    FASTMINE_UNROLL for (int i = 0; i < Lanes / 2; ++i) {
      const V a = square[i], b = square[i + Lanes / 2];
      next[2 * i] = FASTMINE_SHUFFLE(a, b, (Lane / 2 + Lane % 2 * Lanes)...);
      next[2 * i + 1] = FASTMINE_SHUFFLE(a, b, (Lane / 2 + Lane % 2 * Lanes + Lanes / 2)...);
    }
    FASTMINE_UNROLL for (int i = 0; i < Lanes; ++i) square[i] = next[i];
  }
}

template <int Start, class V, int... Lane>
FASTMINE_INLINE V every_other_lane(V a, V b, std::integer_sequence<int, Lane...>) {
  return FASTMINE_SHUFFLE(a, b, (Start + 2 * Lane)...);
}
// Half of a's lanes, followed by half of b's.
template <class V>
FASTMINE_INLINE V even_lanes(V a, V b) {
  return every_other_lane<0>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}
template <class V>
FASTMINE_INLINE V odd_lanes(V a, V b) {
  return every_other_lane<1>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

// Folds each of a square's vectors into one lane of the result, far faster than one at a time.
// halve(a, b) combines even_lanes(a, b) with odd_lanes(a, b). The square is overwritten.
template <class Item, int Lanes, class Halve>
FASTMINE_INLINE Item fold_each(Item (&square)[Lanes], Halve halve) {
  FASTMINE_UNROLL for (int count = Lanes / 2; count > 0; count /= 2) {
    FASTMINE_UNROLL for (int i = 0; i < count; ++i) {
      square[i] = halve(square[2 * i], square[2 * i + 1]);
    }
  }
  return square[0];
}

// Reads up to a vector's worth of rows and of columns, and calls line(k, vector) for each column.
// Missing rows count as zeros.
template <class T, class Line>
FASTMINE_INLINE void transpose_block(const T* from, int64_t stride, int64_t rows, int64_t columns,
                                     Line line) {
  Vec<T> square[kLanes<T>];
  FASTMINE_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
    square[r] = r < rows ? load_first(from + r * stride, columns) : Vec<T>{};
  }
  transpose(square, std::make_integer_sequence<int, kLanes<T>>{});
  FASTMINE_UNROLL for (int k = 0; k < kLanes<T>; ++k) {
    if (k < columns) line(k, square[k]);
  }
}

// Lays `count` rows out as a panel: line k holds entry k of each of `Width` rows.
template <int Width, class T>
void transpose_to_panel(const T* rows, int64_t stride, int64_t count, int64_t depth, T* panel) {
  for (int first = 0; first < Width; first += kLanes<T>) {
    const T* from = first < count ? rows + first * stride : rows;
    each_vector<kLanes<T>>(depth, [&](int64_t start, int64_t columns) {
      transpose_block(from + start, stride, count - first, columns, [&](int k, Vec<T> line) {
        store(panel + (start + k) * Width + first, line);
      });
    });
  }
}

struct MultiplyAdd {
  template <class V>
  FASTMINE_INLINE V operator()(V sum, V a, V b) const {
    return fma(a, b, sum);
  }
};

}  // namespace fastmine
