// Where each of a row's distances falls among a few sorted thresholds.
//
// A binary search, run a level at a time over the whole row. A level's thresholds fit in
// registers, so looking one up for every lane is a shuffle.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/buffer.h"
#include "look_up.h"

namespace fastmine {

template <class T>
class Ranks {
 public:
  explicit Ranks(int64_t length) : of(length), below(length + 1), length_(length) {}

  // Ranks a padded row among `count` ≥ 1 ascending thresholds.
  void find(const T* row, const T* thresholds, int64_t count) {
    const int levels = std::bit_width(uint64_t(count));
    Buffer<T> tree((int64_t{1} << levels) + 2 * kLanes<T>, kInfinity<T>);
    for (int64_t i = 0; i < count; ++i) {
      // In sorted order, the levels of a complete tree alternate like the marks on a ruler.
      const int height = std::countr_zero(uint64_t(i + 1));
      tree[((int64_t{1} << levels) + i + 1) >> (height + 1)] = thresholds[i];
    }
    for (int64_t begin = 0; begin < length_; begin += kStretch) {
      const int64_t n = std::min(kStretch, length_ - begin);
      std::fill_n(of + begin, n, 0);
      for (int level = 0; level < levels; ++level) {
        descend<kLanes<T>>(row + begin, n, tree + (int64_t{1} << level), int64_t{1} << level,
                           level + 1 == levels ? count : std::numeric_limits<Int<T>>::max(),
                           of + begin);
      }
    }
  }

  // Fills `below` after `find`.
  void count_below(int64_t count) {
    // Several histograms, because neighbours often share a rank and would wait on each other.
    constexpr int kWays = 4;
    Buffer<int32_t> histogram((count + 1) * kWays, 0);
    const Int<T>* ranks = of;
    int32_t* bins = histogram;
    for (int64_t j = 0, n = length_; j < n; j += kWays) {
      FASTMINE_UNROLL for (int way = 0; way < kWays; ++way)++ bins[ranks[j + way] * kWays + way];
    }
    int32_t sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      below[i] = sum = std::accumulate(bins + i * kWays, bins + (i + 1) * kWays, sum);
    }
  }

  Buffer<Int<T>> of;      // for each distance, how many thresholds are at or below it
  Buffer<int32_t> below;  // for each threshold, how many distances are below it

 private:
  static constexpr int64_t kStretch = 2048;  // stays in the first cache through all the levels
  // Below AVX2 there is no shuffle by a vector of indices that is worth having.
  static constexpr int kLargestShuffled = kVectorBytes > 16 ? 8 * kLanes<T> : 0;

  template <int Size>
  static void descend(const T* row, int64_t n, const T* level, int64_t size, Int<T> most,
                      Int<T>* ranks) {
    if constexpr (Size > kLargestShuffled) {
      for (int64_t j = 0; j < n; ++j) {
        ranks[j] = std::min<Int<T>>(most, 2 * ranks[j] + (level[ranks[j]] <= row[j]));
      }
    } else if (size > Size) {
      descend<2 * Size>(row, n, level, size, most, ranks);
    } else {
      for (int64_t j = 0; j < n; j += kLanes<T>) {
        const Mask<T> node = load(ranks + j);
        const Mask<T> next =
            look_up<Size>(level, node) <= load(row + j) ? node + node + 1 : node + node;
        store(ranks + j, vmin(next, splat(most)));
      }
    }
  }

  const int64_t length_;
};

}  // namespace fastmine
