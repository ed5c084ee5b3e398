// Where each of a row's distances falls among a few sorted thresholds.
//
// A binary search in every lane. A level's thresholds usually fit in registers, so looking one up
// is a shuffle, and several vectors descend together to hide its latency.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/core/look_up.h"
#include "distance_rows.h"

namespace fastmine {

template <class T>
class Ranks {
 public:
  explicit Ranks(int64_t length) : of(length), below(length + kAtOnce), length_(length) {}

  // Ranks a padded row among `count` ≥ 1 ascending thresholds.
  void find(const T* row, const T* thresholds, int64_t count) {
    // The levels of a binary heap are full, but for the last, which holds the first few leaves.
    const int64_t last = std::bit_floor(uint64_t(count + 1)), leaves = count + 1 - last;
    Buffer<T> heap(2 * last + 2 * kLanes<T>, kInfinity<T>);
    for (int64_t i = 0; i < count; ++i) {
      // In sorted order, the levels of a complete tree alternate like the marks on a ruler.
      const int64_t mark = i < 2 * leaves ? i + 1 : 2 * (i + 1 - leaves);
      heap[(2 * last + mark) >> (std::countr_zero(uint64_t(mark)) + 1)] = thresholds[i];
    }
    Int<T>* const ranks = of;
    const Mask<T> end = splat<Int<T>>(leaves);
    for (int64_t begin = 0, n = length_; begin < n; begin += kTogether * kLanes<T>) {
      Mask<T> nodes[kTogether];
      Vec<T> least = splat(kInfinity<T>);
      FASTMINE_UNROLL for (int v = 0; v < kTogether; ++v) {
        const T* d = row + begin + v * kLanes<T>;
        prefetch(d, n);  // the next row may be in no cache
        nodes[v] = -(heap[1] <= load(d)), least = vmin(least, load(d));
      }
      // After some training, most negatives are past all of the thresholds.
      if (!bits(least < thresholds[count - 1])) {
        std::fill_n(ranks + begin, kTogether * kLanes<T>, count);
        continue;
      }
      for (int64_t size = 2; size < last; size *= 2) {
        descend(row + begin, heap + size, size, nodes,
                [](Mask<T> node, Mask<T> right) { return node + node - right; });
      }
      if (leaves) {
        descend(row + begin, heap + last, leaves, nodes,
                [&](Mask<T> node, Mask<T> right) { return node + vmin(node - right, end); });
      }
      FASTMINE_UNROLL for (int v = 0; v < kTogether; ++v)
          store(ranks + begin + v * kLanes<T>, nodes[v]);
    }
  }

  // Fills `below` after `find`.
  void count_below(int64_t count) {
    if (count <= 3 * kVectorBytes / 2) return count_in_bytes(count);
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
  static constexpr int kTogether = std::min<int>(8, kTileColumns / kLanes<T>);
  static constexpr int kAtOnce = 4;  // thresholds that share a pass over the ranks
  // Below AVX2 there is no shuffle by a vector of indices that is worth having.
  static constexpr int kLargestShuffled = kVectorBytes > 16 ? 8 * kLanes<T> : 0;

  // For few thresholds, comparing each with a whole vector of one-byte ranks beats a histogram.
  void count_in_bytes(int64_t count) {
    using Bytes = Vec<int8_t>;
    // No byte overflows within a stretch.
    constexpr int kStretch = 127 * kVectorBytes / kTileColumns * kTileColumns;
    std::fill_n(below.data(), count + kAtOnce, 0);
    for (int64_t begin = 0; begin < length_; begin += kStretch) {
      const int64_t n = std::min<int64_t>(kStretch, length_ - begin);
      int8_t ranks[kStretch];
      std::copy_n(of + begin, n, ranks);
      for (int k = 0; k < count; k += kAtOnce) {
        Bytes counts[kAtOnce] = {};
        for (int64_t j = 0; j < n; j += kVectorBytes) {
          FASTMINE_UNROLL for (int i = 0; i < kAtOnce; ++i) counts[i] -=
              load(ranks + j) < int8_t(k + i + 1);
        }
        FASTMINE_UNROLL for (int i = 0; i < kAtOnce; ++i) {
          const auto pairs = (Vec<int16_t>)counts[i];
          below[k + i] += lane_sum((pairs & 255) + (pairs >> 8));
        }
      }
    }
  }

  // Sets each node to next(node, whether its threshold is at or below the distance). For a node
  // past `size`, that is either answer.
  template <int Size = kLanes<T>, class Next>
  static FASTMINE_INLINE void descend(const T* row, const T* level, int64_t size,
                                      Mask<T> (&nodes)[kTogether], Next next) {
    if constexpr (Size <= kLargestShuffled) {
      if (size > Size) return descend<2 * Size>(row, level, size, nodes, next);
    }
    FASTMINE_UNROLL for (int v = 0; v < kTogether; ++v) {
      Vec<T> found;
      if constexpr (Size <= kLargestShuffled) {
        found = look_up<Size>(level, nodes[v]);
      } else {
        found = gather(level, nodes[v]);
      }
      nodes[v] = next(nodes[v], found <= load(row + v * kLanes<T>));
    }
  }

  const int64_t length_;
};

}  // namespace fastmine
