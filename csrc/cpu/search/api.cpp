// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "gallery_search.h"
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
    if (is_gallery(batch, k) && GallerySearch<T>(batch, k).run(pool, found)) return;
    if (is_thin(batch)) return require_finite(find_thin_neighbors<T>(batch, k, pool, found));
    const Points<T> points(batch, pool);
    require_finite(points.finite);
    find_neighbors(points, k, Beyond<T>(batch), found);
  });
}

void match_ranks(const Batch& batch, const int64_t* groups, const int64_t* ref_groups, double* sums,
                 const ThreadPool& pool) {
  with_points(batch, pool, [&](const auto& points) {
    require_finite(points.finite);
    rank_matches(points, groups, ref_groups, sums);
  });
}

}  // namespace fastmine
