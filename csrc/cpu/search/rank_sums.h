// Retrieval's figures for one anchor, from how many negatives come before each of its matches.
#pragma once

#include "api.h"

namespace fastmine {

// How many of `count` sorted values are below `value`, with no branch to mispredict.
template <class T>
inline int64_t count_below(const T* sorted, int64_t count, T value) {
  int64_t first = 0;
  for (; count > 1; count -= count / 2)
    first += (sorted[first + count / 2 - 1] < value) * (count / 2);
  return first + (count && sorted[first] < value);
}

// Of the anchor's matches, `leading` come before every negative. Between each of the `ranked` that
// follow and the match before it lie `negatives_before` negatives.
inline void write_rank_sums(int64_t matches, int64_t leading, int64_t ranked,
                            const int32_t* negatives_before, double* sums) {
  int64_t rank = leading;
  double within_count = leading, overall = leading;
  for (int64_t i = 0; i < ranked; ++i) {
    rank += 1 + negatives_before[i];
    overall += double(leading + i + 1) / rank;
    if (rank <= matches) within_count = overall;
  }
  const double first = leading ? 1 : ranked ? 1 + negatives_before[0] : 0;
  sums[0] = matches, sums[1] = first, sums[2] = within_count, sums[3] = overall, sums[4] = rank;
}

}  // namespace fastmine
