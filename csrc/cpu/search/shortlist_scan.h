// Exact k nearest negatives, by filter and refine.
//
// Each anchor keeps a limit on quantized distance, past which no reference can be among its k
// nearest. The few references within the limit are shortlisted, and measured exactly at the end.
// With `beyond` it also has a floor, below which every reference is too near.
// Every anchor meets its references in a fixed order, whatever the number of threads.
#pragma once

#include "copies.h"
#include "shortlists.h"

namespace fastmine {

template <class T, bool Floored = false>
class ShortlistScan {
 public:
  ShortlistScan(const Points<T>& points, const Quantized& quantized, int64_t k,
                Beyond<T> beyond = {})
      : points_(points),
        quantized_(quantized),
        k_(k),
        beyond_(beyond),
        kept_(without_spare_copies(points, quantized, k)) {}

  // Calls found(anchor, k neighbours in order) for the queries that the filter can narrow down,
  // and returns the anchors of the rest.
  template <class Found>
  std::vector<int32_t> run(const std::vector<Query>& queries, Found found, double from,
                           double to) const {
    const int64_t count = queries.size();
    const ThreadPool pool = points_.pair_pool(count);
    Buffer<bool> unresolved(count, true);
    if (mostly_unresolved(queries)) {
      // Leave them all to whole rows.
    } else if (points_.alone && count == points_.anchor_count && count >= 8 * kBlock) {
      Shortlists<T> lists(points_, quantized_, k_, beyond_, queries.data(), count);
      scan_symmetric(lists, pool, from, to);
      pool.run_ranges(count, kBlock, [&](int64_t begin, int64_t end, int) {
        for (int64_t q = begin; q < end; ++q) unresolved[q] = !lists.finish(q, found);
      });
    } else {
      const int64_t step =
          std::min(round_up(ceil_div(count, 2 * pool.size), kTileRows), kBlock / 2);
      auto scan_range = [&](int64_t begin, int64_t end, int) {
        Shortlists<T> lists(points_, quantized_, k_, beyond_, queries.data() + begin, end - begin);
        scan<false>(lists, 0, end - begin, 0, points_.ref_count);
        for (int64_t q = begin; q < end; ++q) unresolved[q] = !lists.finish(q - begin, found);
      };
      pool.run_ranges(count, step, scan_range, from, to);
    }
    std::vector<int32_t> rest;
    for (int64_t q = 0; q < count; ++q) {
      if (unresolved[q]) rest.push_back(queries[q].anchor);
    }
    return rest;
  }

 private:
  static constexpr int64_t kBlock = 192;
  static_assert(kBlock % kTileRows == 0 && kBlock % kFilterPanel == 0);

  // Tries one tile of the queries, since giving up on each in turn costs as much as its whole row.
  bool mostly_unresolved(const std::vector<Query>& queries) const {
    if (queries.size() < 32 * kTileRows) return false;
    Query sample[kTileRows];
    for (int r = 0; r < kTileRows; ++r) sample[r] = queries[r * (queries.size() / kTileRows) + r];
    Shortlists<T> lists(points_, quantized_, k_, beyond_, sample, kTileRows);
    scan<false>(lists, 0, kTileRows, 0, points_.ref_count);
    int unresolved = 0;
    for (int r = 0; r < kTileRows; ++r) unresolved += !lists.is_resolved(r);
    return 2 * unresolved > kTileRows;
  }

  // A tile serves its rows and its columns. In round r, blocks whose numbers add up to r meet, so
  // no two tasks of a round share a shortlist.
  void scan_symmetric(Shortlists<T>& lists, const ThreadPool& pool, double from, double to) const {
    const int64_t count = points_.anchor_count, blocks = ceil_div(count, kBlock);
    const double share = (to - from) / blocks;
    for (int64_t round = 0; round < blocks; ++round) {
      auto meet = [&](int64_t block, int) {
        const int64_t first = block * kBlock, slot = (round + blocks - block) % blocks * kBlock;
        const int64_t last = std::min(count, first + kBlock), end = std::min(count, slot + kBlock);
        if (first < slot) scan<true>(lists, first, last, slot, end, round * kBlock);
        if (first == slot) scan<false>(lists, first, last, slot, end, round * kBlock);
      };
      pool.run(blocks, meet, from + share * round, from + share * (round + 1));
    }
  }

  // The bits of `kept_` from a slot to the end of its word.
  uint64_t kept_from(int64_t slot) const { return kept_[slot / 64] >> slot % 64; }

  // Puts the half squares that are below a floor above every limit.
  template <class Floor>
  static FASTMINE_INLINE Ints unless_below(Ints half, Floor floor) {
    if constexpr (Floored) return half < floor() ? splat(INT32_MAX) : half;
    return half;
  }

  // Offers the references in [begin, end) to the lists [first, last), and the reverse if `Mutual`.
  // The lists have met `before` references already.
  template <bool Mutual>
  void scan(Shortlists<T>& lists, int64_t first, int64_t last, int64_t begin, int64_t end,
            int64_t before = 0) const {
    const int64_t count = last - first;
    const int32_t* rows[kBlock];
    int32_t row_half_squares[kBlock];
    for (int64_t r = 0; r < round_up(count, kTileRows); ++r) {
      const int32_t anchor = lists.anchor(first + std::min(r, count - 1));
      rows[r] = quantized_.anchor(anchor);
      row_half_squares[r] = quantized_.half_squares[points_.first_anchor + anchor];
    }
    const int32_t *limits = lists.limits, *floors = lists.floors;
    for (int64_t slot = begin; slot < end; slot += kFilterPanel) {
      if (!Mutual && lists.given_up(first, last) == count) return;
      const int64_t met = before + slot - begin + kFilterPanel;
      for (int64_t top = 0; top < count; top += kTileRows) {
        FilterTile tile;
        quantized_.products(rows + top, slot, tile);
        for (int64_t r = top; r < std::min(top + kTileRows, count); ++r) {
          int32_t half_squares[kFilterPanel];
          uint64_t for_row = 0, for_columns = 0;
          Ints least = splat(INT32_MAX);
          FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
            const Ints half = load(quantized_.half_squares + slot + v * kInts) +
                              row_half_squares[r] - tile[r - top][v];
            store(half_squares + v * kInts, half);
            least = vmin(least, unless_below(half, [&] { return floors[first + r]; }));
            if (Mutual) {
              const Ints own = unless_below(half, [&] { return load(floors + slot + v * kInts); });
              for_columns |= uint64_t{bits(own <= load(limits + slot + v * kInts))} << (v * kInts);
            }
          }
          if (for_columns && kept_from(first + r) & 1) {
            each_bit(for_columns & lists.negatives_among(first + r, slot), [&](int bit) {
              lists.template admit<Floored>(slot + bit, half_squares[bit], first + r, met);
            });
          }
          if (!bits(least <= limits[first + r])) continue;
          FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
            const Ints half =
                unless_below(load(half_squares + v * kInts), [&] { return floors[first + r]; });
            for_row |= uint64_t{bits(half <= limits[first + r])} << (v * kInts);
          }
          each_bit(for_row & kept_from(slot) & lists.negatives_among(first + r, slot),
                   [&](int bit) {
                     if (half_squares[bit] <= limits[first + r])
                       lists.template admit<Floored>(first + r, half_squares[bit], slot + bit, met);
                   });
        }
      }
    }
  }

  const Points<T>& points_;
  const Quantized& quantized_;
  const int64_t k_;
  const Beyond<T> beyond_;
  const Buffer<uint64_t> kept_;
};

}  // namespace fastmine
