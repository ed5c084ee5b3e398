// Vectors of the widest size that this build's instruction set has.
//
// They are the compiler's own vector types, so arithmetic, comparisons and `mask ? a : b` work on
// them as on numbers. Only what those cannot say is spelled out per instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FASTMINE_INLINE inline __attribute__((always_inline))
#define FASTMINE_INLINE_LAMBDA __attribute__((always_inline))
#define FASTMINE_UNROLL _Pragma("GCC unroll 32")

namespace fastmine {

#if defined(__AVX512F__)
#define FASTMINE_X86(name) _mm512_##name
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
#define FASTMINE_X86(name) _mm256_##name
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__SSE2__)
#define FASTMINE_X86(name) _mm_##name
constexpr int kVectorBytes = 16, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 32;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorType<T, Lanes>::type;

// The integer as wide as T. A comparison of Vec<T> gives Mask<T>: −1 where true, else 0.
template <class T>
using Int = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Mask = Vec<Int<T>>;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

template <class T>
FASTMINE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, …
template <class T>
FASTMINE_INLINE Vec<T> iota() {
  Vec<T> v;
  FASTMINE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = lane;
  return v;
}

template <class T, int Lanes = kLanes<T>>
FASTMINE_INLINE Vec<T, Lanes> load(const T* from) {
  typedef Vec<T, Lanes> Unaligned __attribute__((aligned(1)));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class V>
FASTMINE_INLINE void store(Element<V>* to, V value) {
  typedef Vec<Element<V>, sizeof(V) / sizeof(Element<V>)> Unaligned __attribute__((aligned(1)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// The first `count` lanes, and zeros; nothing past them is read.
template <class T, int Lanes = kLanes<T>>
FASTMINE_INLINE Vec<T, Lanes> load_first(const T* from, int64_t count) {
  using V = Vec<T, Lanes>;
  if (count >= Lanes) return load<T, Lanes>(from);
#if defined(__AVX512F__)
  const uint32_t words = (1u << (count * sizeof(T) / 4)) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi32(words, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi32(words, from);
#elif defined(__AVX2__)
  const int32_t words = count * sizeof(T) / 4;
  const auto* start = reinterpret_cast<const int*>(from);
  if constexpr (sizeof(V) == 32) {
    return (V)_mm256_maskload_epi32(start, (__m256i)(iota<int32_t>() < words));
  }
  if constexpr (sizeof(V) == 16) {
    return (V)_mm_maskload_epi32(start, (__m128i)(Vec<int32_t, 4>{0, 1, 2, 3} < words));
  }
#endif
  V v{};
  FASTMINE_UNROLL for (int lane = 0; lane < Lanes - 1; ++lane) {
    if (lane < count) v[lane] = from[lane];
  }
  return v;
}

template <class V>
FASTMINE_INLINE void store_first(Element<V>* to, V value, int64_t count) {
  constexpr int lanes = sizeof(V) / sizeof(Element<V>);
  if (count >= lanes) return store(to, value);
#if defined(__AVX512F__)
  const uint32_t words = (1u << (count * sizeof(Element<V>) / 4)) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi32(to, words, (__m512i)value);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi32(to, words, (__m256i)value);
#endif
  FASTMINE_UNROLL for (int lane = 0; lane < lanes - 1; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
}

// Asks for the element `ahead` places on, which need not exist.
template <class T>
FASTMINE_INLINE void prefetch(const T* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + ahead * sizeof(T)), 0, 2);
}

template <class T>
FASTMINE_INLINE void prefetch_all(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) prefetch(from, i);
}

// A full vector of W from as many T, which is W or float.
template <class W, class T>
FASTMINE_INLINE Vec<W> load_as(const T* from, int64_t count = kLanes<W>) {
  const auto narrow = load_first<T, kLanes<W>>(from, count);
#if defined(__AVX2__)
  if constexpr (sizeof(T) < sizeof(W)) return FASTMINE_X86(cvtps_pd)(narrow);
#endif
  return __builtin_convertvector(narrow, Vec<W>);
}

// The same lanes, each converted to T.
template <class T, class V>
FASTMINE_INLINE auto narrow(V wide) {
  return __builtin_convertvector(wide, Vec<T, sizeof(V) / sizeof(Element<V>)>);
}

// Calls body(start, count) for each vector's worth of n elements. In all calls but the last, the
// compiler knows that the count is full.
template <int Lanes, class Body>
FASTMINE_INLINE void each_vector(int64_t n, Body body) {
  int64_t start = 0;
  for (; start + Lanes <= n; start += Lanes) body(start, int64_t{Lanes});
  if (start < n) body(start, n - start);
}

template <class V>
FASTMINE_INLINE V vmin(V a, V b) {
#if defined(FASTMINE_X86)
  if constexpr (std::is_same_v<V, Vec<float>>) return FASTMINE_X86(min_ps)(a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return FASTMINE_X86(min_pd)(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
FASTMINE_INLINE V vmax(V a, V b) {
#if defined(FASTMINE_X86)
  if constexpr (std::is_same_v<V, Vec<float>>) return FASTMINE_X86(max_ps)(a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return FASTMINE_X86(max_pd)(a, b);
#endif
  return a > b ? a : b;
}

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFusesMultiplyAdd = true;
#else
constexpr bool kFusesMultiplyAdd = false;
#endif

// a·b + c. The build fuses nothing by itself, so that equal inputs round equally everywhere.
template <class V>
FASTMINE_INLINE V fma(V a, V b, V c) {
#if defined(__FMA__)
  if constexpr (std::is_same_v<V, Vec<float>>) return FASTMINE_X86(fmadd_ps)(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return FASTMINE_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

template <class V>
FASTMINE_INLINE V vsqrt(V v) {
#if defined(FASTMINE_X86)
  if constexpr (std::is_same_v<V, Vec<float>>) return FASTMINE_X86(sqrt_ps)(v);
  if constexpr (std::is_same_v<V, Vec<double>>) return FASTMINE_X86(sqrt_pd)(v);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>) return vsqrtq_f32(v);
  if constexpr (std::is_same_v<V, Vec<double>>) return vsqrtq_f64(v);
#endif
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(v[0]); ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
}

// Combines all the lanes, halving the vector each time.
template <class V, class Combine>
FASTMINE_INLINE Element<V> fold(V v, Combine combine) {
  constexpr int lanes = sizeof(V) / sizeof(Element<V>);
  if constexpr (lanes == 2) {
    return combine(v[0], v[1]);
  } else {
    Vec<Element<V>, lanes / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
FASTMINE_INLINE Element<V> lane_sum(V v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}
template <class V>
FASTMINE_INLINE Element<V> lane_min(V v) {
  return fold(v, [](auto a, auto b) { return a < b ? a : b; });
}
template <class V>
FASTMINE_INLINE Element<V> lane_max(V v) {
  return fold(v, [](auto a, auto b) { return a > b ? a : b; });
}

// A bit for each true lane of a mask.
template <class M>
FASTMINE_INLINE uint32_t bits(M mask) {
  [[maybe_unused]] constexpr bool wide = sizeof(Element<M>) == 8;
#if defined(__AVX512F__)
  return wide ? _mm512_movepi64_mask((__m512i)mask) : _mm512_movepi32_mask((__m512i)mask);
#elif defined(FASTMINE_X86)
  return wide ? FASTMINE_X86(movemask_pd)((Vec<double>)mask)
              : FASTMINE_X86(movemask_ps)((Vec<float>)mask);
#else
  return lane_sum(mask & (splat<Element<M>>(1) << iota<Element<M>>()));
#endif
}

template <class Body>
FASTMINE_INLINE void each_bit(uint64_t set, Body body) {
  for (; set; set &= set - 1) body(__builtin_ctzll(set));
}

}  // namespace fastmine
