// Exact k nearest negatives, by filter and refine.
//
// Each anchor keeps a limit on quantized distance, past which no reference can be among its k
// nearest. The few references within the limit are shortlisted, and measured exactly at the end.
#pragma once

#include <vector>

#include "quantized.h"

namespace fastmine {

struct Neighbor {
  double distance;
  int32_t row;  // the caller's, which breaks ties
  int32_t slot;

  bool operator<(const Neighbor& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

// A sign of −1 makes the farthest reference the least.
template <class T>
Neighbor measured(const Points<T>& points, int64_t anchor, int32_t slot, double sign = 1) {
  return {sign * points.distance(points.first_anchor + anchor, slot), points.row_of[slot], slot};
}

// Past this many exact distances for one anchor, a whole row in floats is cheaper.
inline int64_t refinement_budget(const Relations& relations) {
  return 64 + relations.ref_count / 12;
}

struct Query {
  int32_t anchor;
  int32_t limit = INT32_MAX - 1;  // a known bound on the halves of its k nearest
};

template <class T>
class ShortlistScan {
 public:
  ShortlistScan(const Points<T>& points, const Quantized& quantized, int64_t k)
      : points_(points), quantized_(quantized), k_(k), capacity_(4 * k + 4 * kFilterPanel) {}

  // Calls found(anchor, k neighbours in order) for the queries that the filter can narrow down,
  // and returns the anchors of the rest. Every anchor has at least k negatives.
  template <class Found>
  std::vector<int32_t> run(const std::vector<Query>& queries, Found found, double from, double to) {
    const int64_t count = queries.size();
    const Team team = points_.pair_team(count);
    const int64_t step = std::min(round_up(ceil_div(count, 2 * team.size), kTileRows), kMostRows);
    Buffer<bool> crowded(count);
    auto scan_range = [&](int64_t begin, int64_t end, int) {
      Buffer<Entry> entries(step * capacity_);
      Buffer<int32_t> heaps(step * k_);
      Buffer<Neighbor> neighbors(capacity_);
      Shortlist lists[kMostRows];
      for (int64_t r = 0; r < end - begin; ++r) {
        lists[r] = {queries[begin + r], entries + r * capacity_, heaps + r * k_};
        std::fill_n(lists[r].heap, k_, INT32_MAX);
      }
      scan(lists, end - begin, neighbors);
      for (int64_t r = 0; r < end - begin; ++r) {
        crowded[begin + r] = lists[r].limit == kGivenUp;
        if (crowded[begin + r]) continue;
        drop_excluded(lists[r]);
        refine(lists[r], neighbors);
        found(lists[r].anchor, neighbors.data());
      }
    };
    team.run_ranges(count, step, scan_range, from, to);
    std::vector<int32_t> rest;
    for (int64_t q = 0; q < count; ++q) {
      if (crowded[q]) rest.push_back(queries[q].anchor);
    }
    return rest;
  }

 private:
  static constexpr int64_t kMostRows = 16 * kTileRows;
  static constexpr int32_t kGivenUp = INT32_MIN;
  static constexpr double kHalfError = 2;  // from rounding two squared lengths down

  struct Entry {
    int32_t half, slot;
  };

  struct Shortlist : Query {
    Entry* entries;
    int32_t* heap;  // the k smallest halves, largest on top
    int64_t size = 0, refinements = 0;
  };

  void scan(Shortlist* lists, int64_t count, Neighbor* neighbors) const {
    const int32_t* rows[kMostRows];
    int32_t row_halves[kMostRows];
    for (int64_t r = 0; r < round_up(count, kTileRows); ++r) {
      const int32_t anchor = lists[std::min(r, count - 1)].anchor;
      rows[r] = quantized_.anchor(anchor);
      row_halves[r] = quantized_.halves[points_.first_anchor + anchor];
    }
    int64_t remaining = count;
    for (int64_t slot = 0; slot < points_.ref_count && remaining > 0; slot += kFilterPanel) {
      for (int64_t first = 0; first < count; first += kTileRows) {
        FilterTile tile;
        quantized_.products(rows + first, slot, tile);
        for (int64_t r = first; r < std::min(first + kTileRows, count); ++r) {
          Ints halves[kFilterVectors], least = splat(INT32_MAX);
          FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
            halves[v] =
                load(quantized_.halves + slot + v * kInts) + row_halves[r] - tile[r - first][v];
            least = vmin(least, halves[v]);
          }
          if (!bits(least <= lists[r].limit)) continue;
          admit(lists[r], halves, slot);
          if (lists[r].size > capacity_ - kFilterPanel) make_room(lists[r], neighbors);
          remaining -= lists[r].limit == kGivenUp;
        }
      }
    }
  }

  void admit(Shortlist& list, const Ints* halves, int64_t slot) const {
    auto before = [&](int64_t end) {
      return end <= slot ? 0 : end - slot >= 64 ? ~uint64_t{0} : (uint64_t{1} << (end - slot)) - 1;
    };
    const auto [begin, end, own] = points_.anchors[list.anchor];
    uint64_t within = 0;
    FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
      within |= uint64_t{bits(halves[v] <= list.limit)} << (v * kInts);
    }
    within &= before(points_.ref_count) & ~(before(end) ^ before(begin)) &
              ~(before(own + 1) ^ before(own));
    const int32_t kth = list.heap[0];
    each_bit(within, [&](int bit) {
      const int32_t half = halves[bit / kInts][bit % kInts];
      list.entries[list.size++] = {half, int32_t(slot + bit)};
      if (half < list.heap[0]) replace_top(list.heap, half);
    });
    if (list.heap[0] < kth) {
      list.limit = std::min(list.limit, quantized_.nearer_limit(list.heap[0], kHalfError));
    }
  }

  void replace_top(int32_t* heap, int32_t half) const {
    int64_t at = 0;
    for (int64_t child = 1; child < k_; at = child, child = 2 * at + 1) {
      child += child + 1 < k_ && heap[child + 1] > heap[child];
      if (heap[child] <= half) break;
      heap[at] = heap[child];
    }
    heap[at] = half;
  }

  static void drop_excluded(Shortlist& list) {
    int64_t kept = 0;
    for (int64_t i = 0; i < list.size; ++i) {
      list.entries[kept] = list.entries[i];
      kept += list.entries[i].half <= list.limit;
    }
    list.size = kept;
  }

  void refine(const Shortlist& list, Neighbor* neighbors) const {
    for (int64_t i = 0; i < list.size; ++i) {
      neighbors[i] = measured(points_, list.anchor, list.entries[i].slot);
    }
    std::nth_element(neighbors, neighbors + k_ - 1, neighbors + list.size);
    std::sort(neighbors, neighbors + k_ - 1);
  }

  void make_room(Shortlist& list, Neighbor* neighbors) const {
    drop_excluded(list);
    if (list.size <= capacity_ / 2) return;
    list.refinements += list.size;
    if (list.refinements > refinement_budget(points_)) {
      list.limit = kGivenUp;
      return;
    }
    refine(list, neighbors);
    for (int64_t i = 0; i < k_; ++i) list.entries[i] = {INT32_MIN, neighbors[i].slot};
    list.size = k_;
  }

  const Points<T>& points_;
  const Quantized& quantized_;
  const int64_t k_, capacity_;
};

}  // namespace fastmine
