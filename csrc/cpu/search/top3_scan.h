// The filter of batch-hard mining: each anchor's three nearest negatives and three farthest
// positives, by quantized distance.
//
// A key is a distance with a code for the pair in the low bits, so that plain minima
// track values and indices together, with no branch. When the rows are their own references, each
// tile serves its rows and its columns, and only the upper triangle is visited.
#pragma once

#include <memory>
#include <mutex>

#include "quantized.h"

namespace fastmine {

constexpr int kKept = 3;

// The smallest keys offered, in order, in each lane.
template <int Kept = kKept>
struct SmallestKeys {
  Ints key[Kept];

  FASTMINE_INLINE void offer(Ints offered) {
    FASTMINE_UNROLL for (int i = 0; i < Kept; ++i) {
      const Ints smaller = vmin(key[i], offered);
      offered = vmax(key[i], offered);
      key[i] = smaller;
    }
  }
};

// Merges each lane's keys with its neighbour's: a's in the first half of the lanes, then b's.
FASTMINE_INLINE SmallestKeys<> merge_neighbours(const SmallestKeys<>& a, const SmallestKeys<>& b) {
  static_assert(kKept == 3);
  Ints x[kKept], y[kKept];
  FASTMINE_UNROLL for (int i = 0; i < kKept; ++i) {
    x[i] = even_lanes(a.key[i], b.key[i]), y[i] = odd_lanes(a.key[i], b.key[i]);
  }
  return {{vmin(x[0], y[0]), vmin(vmax(x[0], y[0]), vmin(x[1], y[1])),
           vmin(vmin(x[2], y[2]), vmin(vmax(x[0], y[1]), vmax(x[1], y[0])))}};
}

class Top3Scan {
 public:
  // Positives compete with complemented keys, so the smallest wins on both sides.
  enum Side { kNegatives, kPositives };
  static constexpr int32_t kNoKey = INT32_MAX;
  static constexpr int32_t kCodeMask = 511;
  // Three terms lose their low bits to a key, and two indices' low bits are added to it.
  static constexpr double kKeyError = 4 * (kCodeMask + 1);

  struct Entry {
    int32_t key, slot;  // the key is kNoKey if there are too few candidates
  };

  Top3Scan(const Relations& relations, const Quantized& quantized, const ThreadPool& pool)
      : relations_(relations),
        quantized_(quantized),
        block_(block_size(relations)),
        candidates_(2 * ceil_div(relations.anchor_count, kInts), {no_keys<kKept>(), {}}),
        locks_(new std::mutex[ceil_div(relations.anchor_count, block_)]) {
    const int64_t down = ceil_div(relations.anchor_count, block_);
    const int64_t across = ceil_div(relations.ref_count, block_);
    Buffer<Workspace> workspaces(pool.size);
    auto scan = [&](int64_t task, int worker) {
      // With symmetry, a block meets itself and the half of the others that follow it in a circle.
      const int64_t row = task % down, step = task / down;
      const int64_t column = relations.alone ? (row + step) % down : step;
      if (!relations.alone) return scan_block(row * block_, column * block_, workspaces[worker]);
      scan_block(std::min(row, column) * block_, std::max(row, column) * block_,
                 workspaces[worker]);
    };
    pool.run(relations.alone ? down * (down + 1) / 2 : down * across, scan, 0, 0.9);
  }

  Entry candidate(int64_t anchor, Side side, int rank) const {
    const Candidates& candidates = candidates_[anchor / kInts * 2 + side];
    return {candidates.keys.key[rank][anchor % kInts], candidates.slots[rank][anchor % kInts]};
  }

 private:
  static constexpr int64_t kSmallBlock = 192, kLargeBlock = 384;
  static_assert(kSmallBlock % kTileRows == 0 && kSmallBlock % kFilterPanel == 0);
  static_assert(kLargeBlock <= kCodeMask + 1);

  // Each lane of a row's keys covers the columns that fall in that lane. So few of them matter
  // that two keys will do, and the second counts as the third too.
  using RowKeys = SmallestKeys<2>;
  struct Workspace {
    RowKeys rows[2][kLargeBlock];
    SmallestKeys<> columns[2][kLargeBlock / kInts];
  };

  // Those of a vector of anchors, over all the blocks so far.
  struct Candidates {
    SmallestKeys<> keys;
    Ints slots[kKept];
  };

  template <int Kept>
  static SmallestKeys<Kept> no_keys() {
    SmallestKeys<Kept> kept;
    std::fill_n(kept.key, Kept, splat(kNoKey));
    return kept;
  }

  struct Vectors {
    int begin, end;
  };

  // A tile's anchors; rows past the last anchor repeat it, and are masked.
  struct TileRows {
    const int32_t* data[kTileRows];
    int32_t terms[kTileRows];
    int64_t masked_begin, masked_end;  // outside these slots it has only negatives
  };

  // Not by the number of threads, which must not change the path that an anchor takes.
  static int64_t block_size(const Relations& relations) {
    const double pairs = double(relations.anchor_count) * relations.ref_count;
    return pairs >= 64.0 * kLargeBlock * kLargeBlock ? kLargeBlock : kSmallBlock;
  }

  TileRows tile_rows(int64_t first) const {
    TileRows rows{{}, {}, relations_.ref_count, 0};
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t anchor = std::min(first + r, relations_.anchor_count - 1);
      rows.data[r] = quantized_.anchor(anchor);
      rows.terms[r] = (quantized_.half_squares[relations_.first_anchor + anchor] & ~kCodeMask) +
                      (anchor & kCodeMask);
      auto cover = [&](int64_t begin, int64_t end) {
        if (begin >= end || begin < 0) return;
        rows.masked_begin = std::min(rows.masked_begin, begin);
        rows.masked_end = std::max(rows.masked_end, end);
      };
      const auto [begin, end, own] = relations_.anchors[anchor];
      cover(begin, end);
      cover(own, own + 1);
    }
    return rows;
  }

  void scan_block(int64_t first_anchor, int64_t first_slot, Workspace& space) {
    const int64_t height = std::min(block_, relations_.anchor_count - first_anchor);
    const int64_t width = std::min(block_, relations_.ref_count - first_slot);
    const int64_t tiles = ceil_div(height, kTileRows);
    TileRows rows[kLargeBlock / kTileRows];
    // Positives are met by a range of tiles only; most blocks have none.
    int64_t mixed_begin = tiles, mixed_end = 0;
    for (int64_t t = 0; t < tiles; ++t) {
      rows[t] = tile_rows(first_anchor + t * kTileRows);
      if (rows[t].masked_begin < first_slot + width && rows[t].masked_end > first_slot) {
        mixed_begin = std::min(mixed_begin, t);
        mixed_end = t + 1;
      }
    }
    mixed_begin = std::min(mixed_begin, mixed_end);
    const int64_t first_mixed = mixed_begin * kTileRows / kInts * kInts;
    auto clear_rows = [&](Side side, int64_t begin, int64_t end_tile) {
      std::fill(space.rows[side] + begin, space.rows[side] + round_up(end_tile * kTileRows, kInts),
                no_keys<2>());
    };
    clear_rows(kNegatives, 0, tiles);
    clear_rows(kPositives, first_mixed, mixed_end);
    for (auto& side : space.columns) {
      std::fill_n(side, round_up(width, kFilterPanel) / kInts, no_keys<kKept>());
    }

    for (int64_t position = 0; position < width; position += kFilterPanel) {
      const int64_t slot = first_slot + position;
      Ints terms[kFilterVectors];
      for (int v = 0; v < kFilterVectors; ++v) {
        terms[v] = (load(quantized_.half_squares + slot + v * kInts) & ~kCodeMask) +
                   iota<int32_t>() + int32_t((slot + v * kInts) & kCodeMask);
      }
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t anchor = first_anchor + t * kTileRows;
        if (relations_.alone && anchor >= slot + kFilterPanel) break;
        // The panel's vectors that hold a slot of [begin, end), among those that matter here.
        auto vectors = [&](int64_t begin, int64_t end) {
          begin = std::max({begin, slot, relations_.alone ? anchor : 0});
          end = std::min({end, slot + kFilterPanel, relations_.ref_count});
          return begin < end
                     ? Vectors{int((begin - slot) / kInts), int(ceil_div(end - slot, kInts))}
                     : Vectors{};
        };
        FilterTile tile;
        auto offer = [&](Side side, auto symmetric, Vectors which,
                         auto admit) FASTMINE_INLINE_LAMBDA {
          offer_tile<symmetric>(tile, which, rows[t].terms, terms, space.rows[side] + t * kTileRows,
                                space.columns[side] + position / kInts, admit);
        };
        const bool mixed = rows[t].masked_begin < slot + kFilterPanel && rows[t].masked_end > slot;
        const bool ragged = slot + kFilterPanel > relations_.ref_count ||
                            anchor + kTileRows > relations_.anchor_count;
        if (mixed || ragged) {
          const Vectors used = vectors(0, relations_.ref_count);
          with_count<kFilterVectors>(used.end - used.begin, [&](auto count) {
            quantized_.products<count>(rows[t].data, slot, tile, used.begin);
          });
          offer(kNegatives, std::true_type{}, used, Admit<kNegatives>{relations_, anchor, slot});
          const Vectors classes = vectors(rows[t].masked_begin, rows[t].masked_end);
          if (classes.end)
            offer(kPositives, std::true_type{}, classes,
                  Admit<kPositives>{relations_, anchor, slot});
          continue;
        }
        quantized_.products(rows[t].data, slot, tile);
        auto everyone = [](int, int, Ints key) { return key; };
        if (relations_.alone) {
          offer(kNegatives, std::true_type{}, {0, kFilterVectors}, everyone);
        } else {
          offer(kNegatives, std::false_type{}, {0, kFilterVectors}, everyone);
        }
      }
    }

    {
      const std::lock_guard lock(locks_[first_anchor / block_]);
      merge_rows(kNegatives, space, 0, height, first_anchor, first_slot);
      merge_rows(kPositives, space, first_mixed, std::min(height, mixed_end * kTileRows),
                 first_anchor, first_slot);
    }
    if (!relations_.alone) return;
    const std::lock_guard lock(locks_[first_slot / block_]);
    merge_columns(kNegatives, space, width, first_anchor, first_slot);
    if (mixed_end > 0) merge_columns(kPositives, space, width, first_anchor, first_slot);
  }

  // Turns the keys of pairs that are not on a side into kNoKey.
  template <Side Which>
  struct Admit {
    const Relations& relations;
    int64_t first_anchor, first_slot;

    FASTMINE_INLINE Ints operator()(int r, int v, Ints key) const {
      const int64_t anchor = first_anchor + r;
      if (anchor >= relations.anchor_count) return splat(kNoKey);
      const auto [begin, end, own] = relations.anchors[anchor];
      const Ints slots = iota<int32_t>() + int32_t(first_slot + v * kInts);
      const Ints none = splat(kNoKey);
      key = slots >= (relations.alone ? own : 0) ? (Which == kPositives ? ~key : key) : none;
      key = slots != own ? key : none;
      const auto same = (Vec<uint32_t>)(slots - begin) < uint32_t(end - begin);
      if (Which == kPositives) return same ? key : none;
      return same ? none : slots < int32_t(relations.ref_count) ? key : none;
    }
  };

  template <bool Symmetric, class Filter>
  static FASTMINE_INLINE void offer_tile(const FilterTile& products, Vectors which,
                                         const int32_t* row_terms, const Ints* column_terms,
                                         RowKeys* rows, SmallestKeys<>* columns, Filter admit) {
    SmallestKeys<> column[kFilterVectors];
    FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) column[v] = columns[v];
    for (int r = 0; r < kTileRows; ++r) {
      RowKeys row = rows[r];
      FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
        if (v < which.begin || v >= which.end) continue;
        const Ints key =
            admit(r, v, column_terms[v] + row_terms[r] - (products[r][v] & ~kCodeMask));
        row.offer(key);
        if (Symmetric) column[v].offer(key);
      }
      rows[r] = row;
    }
    FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) columns[v] = column[v];
  }

  // Adds one block's smallest keys for the vector of anchors that starts at `first`.
  FASTMINE_INLINE void merge(Side side, const SmallestKeys<>& kept, int64_t first,
                             int64_t first_partner) {
    Candidates candidates = candidates_[first / kInts * 2 + side];
    FASTMINE_UNROLL for (int from = 0; from < kKept; ++from) {
      Ints key = kept.key[from];
      // A key's low bits are those of anchor + slot, so within a block either one gives the other.
      const Ints code = (side == kPositives ? ~key : key) & kCodeMask;
      Ints slot =
          ((code - iota<int32_t>() - int32_t((first + first_partner) & kCodeMask)) & kCodeMask) +
          int32_t(first_partner);
      FASTMINE_UNROLL for (int i = from; i < kKept; ++i) {
        const Ints held = candidates.keys.key[i], held_slot = candidates.slots[i],
                   wins = key < held;
        candidates.keys.key[i] = vmin(key, held), candidates.slots[i] = wins ? slot : held_slot;
        key = vmax(key, held), slot = wins ? held_slot : slot;
      }
    }
    candidates_[first / kInts * 2 + side] = candidates;
  }

  void merge_rows(Side side, const Workspace& space, int64_t begin, int64_t end,
                  int64_t first_anchor, int64_t first_slot) {
    for (int64_t top = begin; top < end; top += kInts) {
      SmallestKeys<> rows[kInts];
      FASTMINE_UNROLL for (int r = 0; r < kInts; ++r) {
        const auto [first, second] = space.rows[side][top + r].key;
        rows[r] = {{first, second, second}};
      }
      merge(side, fold_each(rows, merge_neighbours), first_anchor + top, first_slot);
    }
  }

  void merge_columns(Side side, const Workspace& space, int64_t width, int64_t first_anchor,
                     int64_t first_slot) {
    for (int64_t c = 0; c < width; c += kInts) {
      merge(side, space.columns[side][c / kInts], first_slot + c, first_anchor);
    }
  }

  const Relations& relations_;
  const Quantized& quantized_;
  const int64_t block_;
  Buffer<Candidates> candidates_;
  std::unique_ptr<std::mutex[]> locks_;  // one for each block of anchors
};

}  // namespace fastmine
