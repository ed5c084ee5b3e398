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
#if !defined(__clang__)
    if constexpr (Size > kLanes<T>)
      return __builtin_shuffle(load(table), load(table + kLanes<T>), index);
    return __builtin_shuffle(load(table), index);
#elif defined(__AVX512F__)
    // Clang has no shuffle by a variable index, so the instructions are named.
    const auto lower = (__m512i)load(table), upper = (__m512i)load(table + Size - kLanes<T>);
    if constexpr (sizeof(T) == 8)
      return (Vec<T>)_mm512_permutex2var_epi64(lower, (__m512i)index, upper);
    return (Vec<T>)_mm512_permutex2var_epi32(lower, (__m512i)index, upper);
#else
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4)
      return (Vec<T>)_mm256_permutevar8x32_epi32((__m256i)load(table), (__m256i)index);
#endif
    return gather(table, index & (Size - 1));
#endif
  }
}

}  // namespace fastmine
