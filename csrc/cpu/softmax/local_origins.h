// Local origins for the gradient, where negatives lie together in a few tight clusters.
//
// A normalised row's gradient is Σ w·(v − u), which cancels in floats if v is much nearer to u than
// to the centre. So each row is written as u = μₐ + y, with μₐ its cluster's origin, and
//   Σ w·(v − u) = Σ w·yᵥ − (Σ w)·yᵤ + Σᵦ Wᵦ·(μᵦ − μₐ),
// where Wᵦ is the weight on cluster b. Cluster 0 has the centre for its origin. After its
// coordinates a row carries a flag for each cluster, and |y|, so the same product gives every Wᵦ
// and Σ w·|y|. Any origins give the right sum; good ones only spare a repeat in doubles.
#pragma once

#include "unit_rows.h"

namespace fastmine {

template <class T>
class LocalOrigins {
 public:
  LocalOrigins(const UnitRows<T>& rows, bool wanted) : rows_(rows), flags_(rows.padded_width) {
    const bool large = rows.ref_count >= 1024 && rows.anchor_count >= 256;
    if (wanted && large && rows.normalize && sizeof(T) == 4) find_origins();
  }

  bool any() const { return count_ > 1; }
  // Of the rows in a gradient's product.
  int64_t width() const { return flags_ + any() * (kMost + 1); }
  int64_t stride() const { return UnitRows<T>::odd_lines(width()); }

  // Writes y, the flags and |y| for consecutive slots.
  void write_offsets(int32_t first, int64_t count, T* out) const {
    const Buffer<double> u(flags_);
    for (int32_t slot = first; slot < first + count; ++slot, out += stride()) {
      rows_.write_exact(&slot, 1, u);
      const int own = cluster_of(u);
      const double square = sum_squares(flags_, [&](int64_t i, int64_t) {
        const Vec<double> y = load(u + i) - load(origin(own) + i);
        store(out + i, narrow<T>(y));
        return y;
      });
      std::fill_n(out + flags_, kMost, T(0));
      out[flags_ + own] = 1, out[flags_ + kMost] = std::sqrt(square);
    }
  }

  // Turns a product's `sums` into Σ w·(v − u) for the row with this `offset`, given Σ w. Returns
  // the total length of the terms that were added.
  double to_differences(T* sums, double weight, const T* offset) const {
    const T* flags = offset + flags_;
    const int own = std::find(flags, flags + kMost, T(1)) - flags;
    const T* on_cluster = sums + flags_;
    for (int64_t i = 0; i < flags_; i += kDoubles) {
      Vec<double> sum = load_as<double>(sums + i) - weight * load_as<double>(offset + i);
      for (int b = 0; b < count_; ++b)
        sum = fma(load(origin(b) + i) - load(origin(own) + i), splat<double>(on_cluster[b]), sum);
      store(sums + i, narrow<T>(sum));
    }
    double length = std::fabs(on_cluster[kMost] + weight * flags[kMost]);
    for (int b = 0; b < count_; ++b) length += std::fabs(on_cluster[b]) * gaps_[own][b];
    return length;
  }

 private:
  static constexpr int kMost = 15;
  // A row joins a cluster whose origin is this much nearer, in squares, than the centre.
  static constexpr double kJoins = 1.0 / 64;

  double* origin(int cluster) const { return origins_ + cluster * flags_; }

  double square_between(const double* u, const double* v) const {
    return sum_squares(flags_, [&](int64_t i, int64_t) { return load(u + i) - load(v + i); });
  }

  int cluster_of(const double* u) const {
    double nearest = kJoins * square_between(u, origin(0));
    int own = 0;
    for (int b = 1; b < count_; ++b) {
      const double square = square_between(u, origin(b));
      if (square < nearest) nearest = square, own = b;
    }
    return own;
  }

  // A sampled anchor becomes an origin if two of its sampled negatives are very near it.
  void find_origins() {
    constexpr int kAnchors = 32, kRefs = 48;
    int32_t slots[kRefs];
    for (int s = 0; s < kRefs; ++s) slots[s] = sampled(s, kRefs, rows_.ref_count);
    const Buffer<double> refs(kRefs * flags_);
    rows_.write_exact(slots, kRefs, refs);
    origins_ = Buffer<double>(kMost * flags_);
    std::copy_n(rows_.wide_centre.data(), flags_, origin(0));
    for (int s = 0; s < kAnchors && count_ < kMost; ++s) {
      const int64_t anchor = sampled(s, kAnchors, rows_.anchor_count);
      const int32_t slot = rows_.first_anchor + anchor;
      double* u = origin(count_);
      rows_.write_exact(&slot, 1, u);
      if (cluster_of(u)) continue;
      const auto [begin, end, own] = rows_.anchors[anchor];
      const double reach = kJoins / 2 * square_between(u, origin(0));
      int near = 0;
      for (int r = 0; r < kRefs; ++r) {
        const bool negative = slots[r] != own && (slots[r] < begin || slots[r] >= end);
        near += negative && square_between(u, refs + r * flags_) < reach;
      }
      count_ += near >= 2;
    }
    for (int a = 0; a < count_; ++a) {
      for (int b = 0; b < count_; ++b)
        gaps_[a][b] = std::sqrt(square_between(origin(a), origin(b)));
    }
  }

  const UnitRows<T>& rows_;
  const int64_t flags_;  // where they start, after a padded row
  int count_ = 1;
  Buffer<double> origins_;
  double gaps_[kMost][kMost];
};

}  // namespace fastmine
