// The searches; fastmine/backends/protocol.py gives the meanings.
#pragma once

#include "cpu/core/batch.h"

namespace fastmine {

struct Pick {
  bool farthest;
  double low, high;
  bool semihard;
};

constexpr int kRankEntries = 5;  // in a row of the sums of `match_ranks`

void extremes(const Batch&, Pick positive, Pick negative, int64_t* picks, const ThreadPool&);
void nearest(const Batch&, int64_t k, void* distances, int64_t* indices, const ThreadPool&);
void match_ranks(const Batch&, const int64_t* groups, const int64_t* ref_groups, double* sums,
                 const ThreadPool&);

}  // namespace fastmine
