// Local origins for large, tight clusters, inside which one common centre leaves every pair close.
//
// Each row is kept as y = u − μₐ, where μₐ is its cluster's origin; cluster 0 is the common centre.
// For rows i and j in clusters a and b,
//   |uᵢ − uⱼ|² = |uᵢ − μᵦ|² + |uⱼ − μₐ|² − |μₐ − μᵦ|² − 2yᵢ·yⱼ,
// so one product of offsets still gives every distance, with three small tables beside it.
#pragma once

#include <vector>

#include "cpu/core/look_up.h"
#include "points.h"

namespace fastmine {

template <class T>
class ClusterOrigins {
 public:
  static constexpr int kMost = 16;

  ClusterOrigins(const Points<T>& points, bool wanted) : points_(points) {
    if (wanted) find_origins();
    if (!any()) return;
    padded_slots_ = round_up(points.slot_count, kSlotAlignment);
    of_ = Buffer<Int<T>>(padded_slots_, 0);
    by_slot_ = Buffer<T>(padded_slots_ * kMost, T(0));
    by_origin_ = Buffer<T>(count() * padded_slots_, T(NAN));
    points.row_pool(points.slot_count * count())
        .run_ranges(points.slot_count, kSlotAlignment, [&](int64_t begin, int64_t end, int) {
          for (int64_t slot = begin; slot < end; ++slot) {
            if (points.holds_row(slot)) place(slot);
          }
        });
  }

  bool any() const { return origins_.size() > 1; }
  int count() const { return origins_.size(); }
  int of(int64_t slot) const { return any() ? of_[slot] : 0; }
  Point<T> origin(int cluster) const { return points_[origins_[cluster]]; }

  // A vector of a point's offset from a cluster's origin.
  FASTMINE_INLINE Vec<double> offset(Point<T> point, int cluster, int64_t start, int64_t n) const {
    return cluster ? point.at(start, n) - origin(cluster).at(start, n)
                   : points_.centred(point, start, n);
  }

  // A vector of μₐ − μᵦ, for two different clusters.
  Vec<double> between(int a, int b, int64_t start, int64_t n) const {
    return a ? offset(origin(a), b, start, n) : -offset(origin(b), 0, start, n);
  }

  // For a slot and a vector of references: the formula's first two terms summed, and its third.
  struct Terms {
    Vec<T> both, between;
    Mask<T> same_cluster;
  };
  FASTMINE_INLINE Terms terms(int64_t slot, int64_t column) const {
    const Int<T> mine = of_[slot];
    const Mask<T> theirs = load(of_ + column);
    return {look_up<kMost>(by_slot_ + slot * kMost, theirs) +
                load(by_origin_ + mine * padded_slots_ + column),
            look_up<kMost>(between_[mine], theirs), theirs == mine};
  }

 private:
  // A row joins a cluster whose origin is this much nearer, in squares, than the centre.
  static constexpr double kJoins = 1.0 / 64, kFounds = 1.0 / 128;

  double square_to(int cluster, int64_t slot) const {
    const Point<T> point = points_[slot];
    return sum_squares(points_.width,
                       [&](int64_t i, int64_t n) { return offset(point, cluster, i, n); });
  }

  // A sampled reference becomes an origin if two more of the sample are very near it.
  void find_origins() {
    const int64_t refs = points_.ref_count;
    std::vector<int32_t> sample(
        std::min<int64_t>(3 * kMost, std::min(refs, points_.anchor_count) / 8));
    for (size_t s = 0; s < sample.size(); ++s) sample[s] = sampled(s, sample.size(), refs);
    while (sample.size() >= 3 && count() < kMost) {
      origins_.push_back(sample.back());
      const double reach = kFounds * square_to(0, sample.back());
      sample.pop_back();
      auto is_near = [&](int32_t slot) {
        const Point<T> a = origin(count() - 1), b = points_[slot];
        return (points_.in_floats ? squared_distance<T>(a, b, points_.width)
                                  : squared_distance<double>(a, b, points_.width)) < reach;
      };
      if (std::erase_if(sample, is_near) < 2) origins_.pop_back();
    }
    for (int a = 1; a < count(); ++a) {
      for (int b = 0; b < a; ++b) {
        between_[a][b] = between_[b][a] = square_to(b, origins_[a]);
        if (sizeof(T) == 4 && between_[a][b] < kLeastFloatSquare) throw NeedsDouble{};
      }
    }
  }

  void place(int64_t slot) {
    double nearest = 0;
    for (int cluster = 0; cluster < count(); ++cluster) {
      const double square = square_to(cluster, slot);
      by_slot_[slot * kMost + cluster] = by_origin_[cluster * padded_slots_ + slot] = square;
      if (cluster == 0) nearest = kJoins * square;
      if (square < nearest) nearest = square, of_[slot] = cluster;
    }
  }

  const Points<T>& points_;
  std::vector<int32_t> origins_{-1};  // their slots
  int64_t padded_slots_ = 0;
  Buffer<Int<T>> of_;
  Buffer<T> by_slot_, by_origin_;  // |uᵢ − μᵦ|², laid out both ways
  T between_[kMost][kMost] = {};
};

}  // namespace fastmine
