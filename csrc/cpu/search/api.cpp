// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "corpus_neighbors.h"
#include "corpus_ranks.h"
#include "match_ranks.h"
#include "neighbors.h"

namespace fastmine {

void extremes(const Batch& batch, Pick positive, Pick negative, int64_t* out,
              const ThreadPool& pool) {
  with_points(batch, pool, [&](const auto& points) {
    std::fill_n(out, 2 * batch.row_count, -1);
    if (!points.finite) return;
    const Buffer<Picks> picks = find_picks(points, positive, negative);
    for (int64_t a = 0; a < batch.row_count; ++a) {
      int64_t* own = out + points.anchor_row(a);
      if (picks[a].positive >= 0) own[0] = points.row_of[picks[a].positive];
      if (picks[a].negative >= 0) own[batch.row_count] = points.row_of[picks[a].negative];
    }
  });
}

void nearest(const Batch& batch, int64_t k, void* distances, int64_t* indices,
             const ThreadPool& pool) {
  with_type(batch, [&]<class T>(T) {
    auto found = [&](int64_t anchor, const Neighbor* neighbors) {
      for (int64_t i = 0; i < k; ++i) {
        static_cast<T*>(distances)[anchor * k + i] = neighbors[i].distance;
        indices[anchor * k + i] = neighbors[i].distance < kInfinity<double> ? neighbors[i].row : -1;
      }
    };
    if (is_thin(batch)) return require_finite(find_thin_neighbors<T>(batch, k, pool, found));
    const Points<T> points(batch, pool);
    require_finite(points.finite);
    find_neighbors(points, k, Beyond<T>(batch), found);
  });
}

void match_ranks(const Batch& batch, const int64_t* groups, const int64_t* ref_groups, bool whole,
                 double* sums, const ThreadPool& pool) {
  with_points(batch, pool, [&](const auto& points) {
    require_finite(points.finite);
    rank_matches(points, groups, ref_groups, whole, sums);
  });
}

void scan_nearest(const Batch& batch, Layouts layouts, int64_t k, double* distances,
                  int64_t* indices, const ThreadPool& pool) {
  const bool doubles = layouts.refs.storage == Storage::kFloat64;
  const bool as_floats = !doubles && layouts.rows.storage != Storage::kFloat64;
  const auto scan = doubles ? scan_neighbors<double> : scan_neighbors<float>;
  const int64_t step = queries_per_pass(batch, 2 * k);
  for (int64_t first = 0; first < batch.row_count; first += step) {
    const QueryBlock queries(batch, layouts.rows, first, std::min(step, batch.row_count - first));
    scan(queries, layouts.refs, k, as_floats, distances + first * k, indices + first * k, pool);
  }
}

void scan_match_ranks(const Batch& batch, Layouts layouts, const int64_t* groups,
                      const int64_t* ref_groups, double* sums, const ThreadPool& pool) {
  if (layouts.refs.storage == Storage::kFloat64) {
    CorpusRanks<double>(batch, layouts, groups, ref_groups, pool).write(sums);
  } else {
    CorpusRanks<float>(batch, layouts, groups, ref_groups, pool).write(sums);
  }
}

}  // namespace fastmine
