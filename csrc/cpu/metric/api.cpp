// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "dense_loss.h"
#include "listing.h"
#include "matrix.h"
#include "neighbors.h"

namespace fastmine {
namespace {

template <class Kernel>
void with_points(const Batch& batch, const Team& team, Kernel kernel) {
  if (batch.is_double) return kernel(Points<double>(batch, team));
  kernel(Points<float>(batch, team));
}

// A listed triplet costs about as much as this many entries of a whole row.
constexpr double kListedCost = 32;

}  // namespace

void loss(const Batch& batch, const Objective& objective, const LossResult& result,
          const Team& team) {
  with_points(batch, team, [&]<class T>(const Points<T>& points) {
    LossOutput<T> output(points, objective, result);
    const int64_t listed = batch.listed_count;
    if (!points.finite) {
      output.write_not_finite();
    } else if (listed >= 0 && listed * kListedCost < double(batch.row_count) * batch.ref_count) {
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
    if (!points.finite) throw std::overflow_error("the rows' squared lengths overflow float64");
    list_rule(points, mining, rule, allocate);
  });
}

void nearest(const Batch& batch, int64_t k, void* distances, int64_t* indices, const Team& team) {
  with_points(batch, team, [&]<class T>(const Points<T>& points) {
    if (!points.finite) throw std::overflow_error("the rows' squared lengths overflow float64");
    find_neighbors(points, k, [&](int64_t anchor, const Neighbor* neighbors) {
      for (int64_t i = 0; i < k; ++i) {
        static_cast<T*>(distances)[anchor * k + i] = neighbors[i].distance;
        indices[anchor * k + i] = neighbors[i].row;
      }
    });
  });
}

void distances(const Batch& batch, void* matrix, const Team& team) {
  with_points(batch, team, [&]<class T>(const Points<T>& points) {
    write_matrix(points, static_cast<T*>(matrix));
  });
}

void distances_gradient(const Batch& batch, const void* matrix, const void* upstream, void* grad,
                        void* ref_grad, const Team& team) {
  with_points(batch, team, [&]<class T>(const Points<T>& points) {
    write_matrix_gradient(points, static_cast<const T*>(matrix), static_cast<const T*>(upstream),
                          {static_cast<T*>(grad), static_cast<T*>(ref_grad), nullptr});
  });
}

}  // namespace fastmine
