// Reads half-precision numbers as floats.
#pragma once

#include "buffer.h"
#include "common/row_math.h"
#include "simd.h"
#include "thread_pool.h"

namespace fastmine {

using Halves = Vec<uint16_t, kLanes<float>>;

FASTMINE_INLINE Vec<float> from_bfloat16(Halves halves) {
  return (Vec<float>)(__builtin_convertvector(halves, Vec<uint32_t>) << 16);
}

FASTMINE_INLINE Vec<float> from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#else
  // No step yields a subnormal float, which would be slow, and zero under torch.set_flush_denormal.
  const auto raw = __builtin_convertvector(halves, Vec<int32_t>), size = raw & 0x7fff;
  const auto normal = (size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  const auto small = (Vec<int32_t>)(__builtin_convertvector(size, Vec<float>) * 0x1p-24f);
  return (Vec<float>)((size < 0x400 ? small : normal) | (raw > 0x7fff ? splat(INT32_MIN) : 0));
#endif
}

constexpr bool is_half(Storage storage) { return storage >= Storage::kFloat16; }

// Elements [first, first + count) of an array, as T: where they lie, or else widened in `scratch`,
// which has room for whole vectors.
template <class T>
FASTMINE_INLINE const T* elements(const void* data, Storage storage, int64_t first, int64_t count,
                                  T* scratch) {
  if constexpr (std::is_same_v<T, float>) {
    if (is_half(storage)) {
      const uint16_t* from = static_cast<const uint16_t*>(data) + first;
      each_vector<kLanes<float>>(count, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
        Halves halves{};
        std::memcpy(&halves, from + i, n * sizeof(uint16_t));
        prefetch(from + i, 2048);
        store(scratch + i,
              storage == Storage::kFloat16 ? from_float16(halves) : from_bfloat16(halves));
      });
      return scratch;
    }
  }
  return static_cast<const T*>(data) + first;
}

// A whole array as T.
template <class T>
class Widened {
 public:
  Widened(const void* stored, Storage storage, int64_t count, const ThreadPool& pool)
      : data(static_cast<const T*>(stored)) {
    if (!is_half(storage)) return;
    data = copy_ = Buffer<T>(round_up(count, kLanes<T>));
    pool.sized_for(4.0 * count).run_ranges(count, 1 << 14, [&](int64_t begin, int64_t end, int) {
      elements(stored, storage, begin, end - begin, copy_ + begin);
    });
  }

  const T* data;

 private:
  Buffer<T> copy_;
};

}  // namespace fastmine
