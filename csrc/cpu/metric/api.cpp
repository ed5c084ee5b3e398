// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "dense_loss.h"
#include "gallery_search.h"
#include "listing.h"
#include "matrix.h"
#include "neighbors.h"

namespace fastmine {
namespace {

void check_range(const int64_t* indices, int64_t count, int64_t lowest, int64_t limit) {
  uint64_t outside = 0;
  for (int64_t i = 0; i < count; ++i)
    outside |= (uint64_t(indices[i]) - lowest) >= uint64_t(limit - lowest);
  if (outside) throw std::out_of_range("an index is out of range");
}

// Calls kernel(T{}) with the working type.
template <class Kernel>
void with_type(const Batch& batch, Kernel kernel) {
  batch.storage == Storage::kFloat64 ? kernel(0.0) : kernel(0.0f);
}

template <class Kernel>
void with_points(const Batch& batch, const Team& team, Kernel kernel) {
  with_type(batch, [&]<class T>(T) { kernel(Points<T>(batch, team)); });
}

void require_finite(bool finite) {
  if (!finite) throw std::overflow_error("the rows' squared lengths overflow float64");
}

// In entries of a whole row, a listed distance costs about 16, and preparing a row 100.
bool is_short_list(const Batch& batch, Mining mining) {
  const double rows = batch.row_count, refs = batch.ref_count;
  const double distances = (mining == Mining::kPairs ? 1 : 2) * batch.listed_count;
  return batch.listed_count >= 0 && 16 * distances < rows * refs + 100 * (rows + refs);
}

// Batch-hard and pairs do little with each row. AMD's cores may lie on different chiplets, and then
// moving a few hundred rows between them takes longer than one core with AVX-512 does.
Team team_for([[maybe_unused]] const Batch& batch, [[maybe_unused]] Mining mining,
              const Team& team) {
#if defined(__AVX512F__)
  const bool light = mining == Mining::kHard || mining == Mining::kPairs;
  if (light && __builtin_cpu_is("amd")) return team.sized_for(work_of(batch) / 2);
#endif
  return team;
}

}  // namespace

void loss(const Batch& batch, const Objective& objective, const LossResult& result,
          const Team& team) {
  if (batch.self_indices) check_range(batch.self_indices, batch.row_count, -1, batch.ref_count);
  const int64_t listed = batch.listed_count;
  if (listed > 0) {
    const int64_t limits[] = {batch.row_count, batch.ref_count,
                              objective.mining == Mining::kPairs ? 2 : batch.ref_count};
    for (int i = 0; i < 3; ++i) check_range(batch.listed + i * listed, listed, 0, limits[i]);
  }
  with_points(
      batch, team_for(batch, objective.mining, team), [&]<class T>(const Points<T>& points) {
        LossOutput<T> output(points, objective, result);
        if (!points.finite) {
          output.write_not_finite();
        } else if (is_short_list(batch, objective.mining)) {
          sparse_loss(
              points, objective, listed, [&](int64_t i) { return listed_item(batch, i); }, output);
        } else if (listed < 0 && objective.mining == Mining::kHard) {
          const Buffer<Picks> picks = find_picks(points, kFarthest, kNearest);
          auto item = [&](int64_t a) { return Item{a, picks[a].positive, picks[a].negative}; };
          sparse_loss(points, objective, batch.row_count, item, output);
        } else {
          DenseLoss<T>(batch, points, objective, output).run();
        }
      });
}

void extremes(const Batch& batch, Pick positive, Pick negative, int64_t* out, const Team& team) {
  with_points(batch, team, [&](const auto& points) {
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

void list_triplets(const Batch& batch, Mining mining, const TripletRule& rule,
                   const std::function<int64_t*(int64_t)>& allocate, const Team& team) {
  with_points(batch, team, [&](const auto& points) {
    require_finite(points.finite);
    list_rule(points, mining, rule, allocate);
  });
}

void nearest(const Batch& batch, int64_t k, void* distances, int64_t* indices, const Team& team) {
  with_type(batch, [&]<class T>(T) {
    auto found = [&](int64_t anchor, const Neighbor* neighbors) {
      for (int64_t i = 0; i < k; ++i) {
        static_cast<T*>(distances)[anchor * k + i] = neighbors[i].distance;
        indices[anchor * k + i] = neighbors[i].row;
      }
    };
    if (is_gallery(batch, k) && GallerySearch<T>(batch, k).run(team, found)) return;
    if (is_thin(batch)) return require_finite(find_thin_neighbors<T>(batch, k, team, found));
    const Points<T> points(batch, team);
    require_finite(points.finite);
    find_neighbors(points, k, found);
  });
}

void distances(const Batch& batch, void* matrix, const Team& team) {
  with_type(batch, [&]<class T>(T) {
    prefer_large_pages(matrix, batch.row_count * batch.ref_count * sizeof(T));
    if (is_thin(batch)) {
      ThinMatrix<T>(batch, team).write(static_cast<T*>(matrix), batch.ref_count);
    } else {
      const Points<T> points(batch, team);
      write_matrix(DistanceRows<T>(points), static_cast<T*>(matrix));
    }
  });
}

void distances_gradient(const Batch& batch, const void* matrix, const void* upstream, void* grad,
                        void* ref_grad, const Team& team) {
  Batch turned = batch;
  std::swap(turned.rows, turned.refs), std::swap(turned.row_count, turned.ref_count);
  auto pass = [&](bool transposed, void* for_rows, void* for_refs) {
    if (transposed) std::swap(for_rows, for_refs);
    with_points(transposed ? turned : batch, team, [&]<class T>(const Points<T>& points) {
      write_matrix_gradient(
          DistanceRows<T>(points, false),
          {static_cast<const T*>(matrix), static_cast<const T*>(upstream), transposed},
          {static_cast<T*>(for_rows), static_cast<T*>(for_refs), nullptr}, 1);
    });
  };
  // The longer side is cut into blocks, unless that gives too few stripes for the threads.
  const auto [shorter, longer] = std::minmax(batch.row_count, batch.ref_count);
  if (stripe_count(longer, shorter, batch.width) >= 4 && (ref_grad || 2 * shorter <= longer)) {
    return pass(batch.row_count < longer, grad, ref_grad);
  }
  pass(false, grad, nullptr);
  if (ref_grad) pass(true, nullptr, ref_grad);
}

}  // namespace fastmine
