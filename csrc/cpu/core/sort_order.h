// The order that sorts a short run of distances.
#pragma once

#include <bit>

#include "buffer.h"
#include "simd.h"

namespace fastmine {

// Flipping a negative number's bits, or else its sign, makes floats order like unsigned integers.
template <class T>
FASTMINE_INLINE auto ordered_bits(T value) {
  using Key = std::make_unsigned_t<Int<T>>;
  constexpr int kSign = 8 * sizeof(T) - 1;
  const auto raw = std::bit_cast<Int<T>>(value + T(0));
  return Key(raw) ^ (Key(raw >> kSign) | Key{1} << kSign);
}

template <class T>
void radix_sort_order(const T* values, int64_t count, int32_t* order) {
  using Key = std::make_unsigned_t<Int<T>>;
  // Padding would be a quarter of the scratch space, which every thread has for itself.
  struct [[gnu::packed]] Item {
    Key key;
    int32_t index;
  };
  Buffer<Item> items(count), spare(count);
  int32_t starts[sizeof(T)][256] = {};
  for (int32_t i = 0; i < count; ++i) {
    items[i] = {ordered_bits(values[i]), i};
    for (unsigned byte = 0; byte < sizeof(T); ++byte)
      ++starts[byte][items[i].key >> 8 * byte & 255];
  }
  for (unsigned byte = 0; byte < sizeof(T); ++byte) {
    if (starts[byte][items[0].key >> 8 * byte & 255] == count) continue;
    for (int32_t sum = 0; int32_t& start : starts[byte]) start = std::exchange(sum, sum + start);
    for (int64_t i = 0; i < count; ++i)
      spare[starts[byte][items[i].key >> 8 * byte & 255]++] = items[i];
    std::swap(items, spare);
  }
  for (int64_t i = 0; i < count; ++i) order[i] = items[i].index;
}

// Writes the order that sorts `count` values; equal values keep their order. The values are
// followed by a vector of infinities.
template <class T>
void sort_order(const T* values, int64_t count, int32_t* order) {
  if (count > 16 * kLanes<T>) return radix_sort_order(values, count, order);
  // For so few, counting each one's predecessors beats a sort's unpredictable branches.
  for (int64_t first = 0; first < count; first += kLanes<T>) {
    const Vec<T> mine = load(values + first);
    const int64_t last = std::min(count, first + kLanes<T>);
    Mask<T> before{};
    for (int64_t i = 0; i < first; ++i) before -= values[i] <= mine;
    for (int64_t i = first; i < last; ++i) {
      before -= iota<Int<T>>() > Int<T>(i - first) ? values[i] <= mine : values[i] < mine;
    }
    for (int64_t i = last; i < count; ++i) before -= values[i] < mine;
    for (int64_t i = first; i < last; ++i) order[before[i - first]] = i;
  }
}

}  // namespace fastmine
