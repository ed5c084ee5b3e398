// table[index] in every lane, by shuffles, for tables that fit in a few registers.
#pragma once

#include <bit>

#include "simd.h"

namespace fastmine {

// For a table of any size.
template <class T>
FASTMINE_INLINE Vec<T> gather(const T* table, Mask<T> index) {
  Vec<T> found{};
  FASTMINE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) found[lane] = table[index[lane]];
  return found;
}

// The table has `Size` entries, a power of two, and fills at least a vector.
template <int Size, class T>
FASTMINE_INLINE Vec<T> look_up(const T* table, Mask<T> index) {
#if defined(__AVX512F__)
  constexpr int kAtOnce = 2 * kLanes<T>;
#else
  constexpr int kAtOnce = kLanes<T>;
#endif
  if constexpr (Size > kAtOnce) {
    // A blend reads the sign, so the bit that chooses the half is shifted there.
    const Mask<T> half = index << (8 * sizeof(T) - std::countr_zero(unsigned{Size}));
    const Vec<T> lower = look_up<Size / 2>(table, index),
                 upper = look_up<Size / 2>(table + Size / 2, index);
    return half < 0 ? upper : lower;
  } else {
#if defined(__clang__)
    return gather(table, index & (Size - 1));
#else
    if constexpr (Size > kLanes<T>)
      return __builtin_shuffle(load(table), load(table + kLanes<T>), index);
    return __builtin_shuffle(load(table), index);
#endif
  }
}

}  // namespace fastmine
