// table[index] in every lane, by shuffles, for tables that fit in a few registers.
#pragma once

#include "cpu/simd.h"

namespace fastmine {

// The table has `Size` entries, a power of two, and fills at least a vector.
template <int Size, class T>
FASTMINE_INLINE Vec<T> look_up(const T* table, Mask<T> index) {
#if defined(__AVX512F__)
  constexpr int kAtOnce = 2 * kLanes<T>;
#else
  constexpr int kAtOnce = kLanes<T>;
#endif
  if constexpr (Size > kAtOnce) {
    return (index & (Size / 2)) != 0 ? look_up<Size / 2>(table + Size / 2, index)
                                     : look_up<Size / 2>(table, index);
  } else {
#if defined(__clang__)
    Vec<T> found;
    FASTMINE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      found[lane] = table[index[lane] & (Size - 1)];
    }
    return found;
#else
    if constexpr (Size > kLanes<T>)
      return __builtin_shuffle(load(table), load(table + kLanes<T>), index);
    return __builtin_shuffle(load(table), index);
#endif
  }
}

}  // namespace fastmine
