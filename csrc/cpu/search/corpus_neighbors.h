// Exact k nearest neighbours from one pass over the references: a heap for each query.
#pragma once

#include <mutex>

#include "corpus_scan.h"
#include "neighbor.h"

namespace fastmine {

// Writes k distances and indices for each query. With `as_floats` the caller will round them so.
template <class T>
void scan_neighbors(const QueryBlock& queries, Layout refs, int64_t k, bool as_floats,
                    double* distances, int64_t* indices, const ThreadPool& pool) {
  const CorpusScan<T> scan(queries, refs, pool);
  const Beyond<double> beyond(queries.batch);
  const double least_key = queries.batch.metric == Metric::kDot ? -kInfinity<double> : 0;
  // The threads share the heaps, so that each rules out as much as all have learnt.
  Buffer<Neighbor> heaps(queries.count * k, kNoNeighbor);
  std::vector<std::mutex> locks(queries.count);

  scan.run([&](const auto& pair, int) {
    const Neighbor candidate{pair.key(), pair.row, pair.row};
    const double distance = queries.distance(candidate.distance);
    const bool admitted = !beyond || beyond.admits(queries.first + pair.query,
                                                   as_floats ? float(distance) : distance);
    const std::lock_guard locked(locks[pair.query]);
    Neighbor* heap = heaps + pair.query * k;
    if (admitted && candidate < heap[0]) {
      std::pop_heap(heap, heap + k);
      heap[k - 1] = candidate;
      std::push_heap(heap, heap + k);
    }
    // A later row can at best tie with k copies of the query, and would lose.
    const bool settled = heap[0].distance == least_key && heap[0].row <= pair.row;
    return settled ? -kInfinity<double> : heap[0].distance;
  });

  scan.pool.run_ranges(queries.count, ceil_div(1024, k), [&](int64_t begin, int64_t end, int) {
    for (int64_t q = begin; q < end; ++q) std::sort_heap(heaps + q * k, heaps + (q + 1) * k);
    for (int64_t i = begin * k; i < end * k; ++i) {
      distances[i] = queries.distance(heaps[i].distance);
      indices[i] = heaps[i].slot;
    }
  });
}

}  // namespace fastmine
