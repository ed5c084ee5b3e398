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
void match_ranks(const Batch&, const int64_t* groups, const int64_t* ref_groups, bool whole,
                 double* sums, const ThreadPool&);

// The scans read rows where they lie. Each side has its own type, and its rows are `stride`
// elements apart. They know of zero rows under the cosine, and `beyond` holds doubles.
struct Layout {
  Storage storage;
  int64_t stride;
};
struct Layouts {
  Layout rows, refs;
};

void scan_nearest(const Batch&, Layouts, int64_t k, double* distances, int64_t* indices,
                  const ThreadPool&);
void scan_match_ranks(const Batch&, Layouts, const int64_t* groups, const int64_t* ref_groups,
                      double* sums, const ThreadPool&);

}  // namespace fastmine
