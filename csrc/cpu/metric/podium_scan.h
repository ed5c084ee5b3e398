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

constexpr int kPlaces = 3;

// The smallest values offered, in order. V is a number, or a vector of separate contests.
template <class V>
struct Podium {
  V place[kPlaces];

  FASTMINE_INLINE void offer(V value) {
    FASTMINE_UNROLL for (int i = 0; i < kPlaces; ++i) {
      const V smaller = vmin(place[i], value);
      value = vmax(place[i], value);
      place[i] = smaller;
    }
  }
};

class PodiumScan {
 public:
  // Positives compete with complemented keys, so the smallest wins on both sides.
  enum Side { kNegatives, kPositives };
  static constexpr int32_t kNobody = INT32_MAX;
  static constexpr int32_t kPlaceMask = 511;
  // Three terms lose their low bits to a key, and two indices' low bits are added to it.
  static constexpr double kKeyError = 4 * (kPlaceMask + 1);

  static int32_t key_of(int64_t entry) { return entry >> 32; }
  static int32_t slot_of(int64_t entry) { return int32_t(entry); }

  PodiumScan(const Relations& relations, const Quantized& quantized, const Team& team)
      : relations_(relations),
        quantized_(quantized),
        block_(block_size(relations, team.size)),
        winners_(2 * relations.anchor_count, {{INT64_MAX, INT64_MAX, INT64_MAX}}),
        locks_(new std::mutex[ceil_div(relations.anchor_count, block_)]) {
    const int64_t down = ceil_div(relations.anchor_count, block_);
    const int64_t across = ceil_div(relations.ref_count, block_);
    Buffer<Workspace> workspaces(team.size);
    auto scan = [&](int64_t task, int worker) {
      // With symmetry, a block meets itself and the half of the others that follow it in a circle.
      const int64_t row = task % down, step = task / down;
      const int64_t column = relations.alone ? (row + step) % down : step;
      if (!relations.alone) return scan_block(row * block_, column * block_, workspaces[worker]);
      scan_block(std::min(row, column) * block_, std::max(row, column) * block_,
                 workspaces[worker]);
    };
    team.run(relations.alone ? down * (down + 1) / 2 : down * across, scan, 0, 0.9);
  }

  // Entries are a key above a slot; those with the key kNobody are empty.
  const Podium<int64_t>& winners(int64_t anchor, Side side) const {
    return winners_[2 * anchor + side];
  }

 private:
  static constexpr int64_t kSmallBlock = 192, kLargeBlock = 384;
  static_assert(kSmallBlock % kTileRows == 0 && kSmallBlock % kFilterPanel == 0);
  static_assert(kLargeBlock <= kPlaceMask + 1);

  // Each lane of a row's podium covers the columns that fall in that lane.
  struct Workspace {
    Podium<Ints> rows[2][kLargeBlock];
    Podium<Ints> columns[2][kLargeBlock / kInts];
  };

  // A tile's anchors; rows past the last anchor repeat it, and are masked.
  struct TileRows {
    const int32_t* data[kTileRows];
    int32_t terms[kTileRows];
    int64_t masked_begin, masked_end;  // outside these slots it has only negatives
  };

  static int64_t block_size(const Relations& relations, int threads) {
    const double pairs = double(relations.anchor_count) * relations.ref_count;
    return pairs >= 8.0 * threads * kLargeBlock * kLargeBlock ? kLargeBlock : kSmallBlock;
  }

  TileRows tile_rows(int64_t first) const {
    TileRows rows{{}, {}, relations_.ref_count, 0};
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t anchor = std::min(first + r, relations_.anchor_count - 1);
      rows.data[r] = quantized_.anchor(anchor);
      rows.terms[r] = (quantized_.halves[relations_.first_anchor + anchor] & ~kPlaceMask) +
                      (anchor & kPlaceMask);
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
    const Podium<Ints> empty{{splat(kNobody), splat(kNobody), splat(kNobody)}};
    std::fill_n(space.rows[kNegatives], tiles * kTileRows, empty);
    std::fill(space.rows[kPositives] + mixed_begin * kTileRows,
              space.rows[kPositives] + mixed_end * kTileRows, empty);
    for (auto& side : space.columns) {
      std::fill_n(side, round_up(width, kFilterPanel) / kInts, empty);
    }

    for (int64_t position = 0; position < width; position += kFilterPanel) {
      const int64_t slot = first_slot + position;
      Ints terms[kFilterVectors];
      for (int v = 0; v < kFilterVectors; ++v) {
        terms[v] = (load(quantized_.halves + slot + v * kInts) & ~kPlaceMask) + iota<int32_t>() +
                   int32_t((slot + v * kInts) & kPlaceMask);
      }
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t anchor = first_anchor + t * kTileRows;
        if (relations_.alone && anchor >= slot + kFilterPanel) break;
        FilterTile tile;
        quantized_.products(rows[t].data, slot, tile);
        auto offer = [&](Side side, auto symmetric, auto admit) {
          offer_tile<symmetric>(tile, rows[t].terms, terms, space.rows[side] + t * kTileRows,
                                space.columns[side] + position / kInts, admit);
        };
        const bool mixed =
            rows[t].masked_begin < std::min(slot + kFilterPanel, first_slot + width) &&
            rows[t].masked_end > slot;
        const bool ragged = slot + kFilterPanel > relations_.ref_count ||
                            anchor + kTileRows > relations_.anchor_count;
        auto everyone = [](int, int, Ints key) { return key; };
        if (mixed || ragged) {
          offer(kNegatives, std::true_type{}, Admit<kNegatives>{relations_, anchor, slot});
          if (mixed)
            offer(kPositives, std::true_type{}, Admit<kPositives>{relations_, anchor, slot});
        } else if (relations_.alone) {
          offer(kNegatives, std::true_type{}, everyone);
        } else {
          offer(kNegatives, std::false_type{}, everyone);
        }
      }
    }

    {
      const std::lock_guard lock(locks_[first_anchor / block_]);
      merge_rows(kNegatives, space, 0, height, first_anchor, first_slot);
      merge_rows(kPositives, space, mixed_begin * kTileRows,
                 std::min(height, mixed_end * kTileRows), first_anchor, first_slot);
    }
    if (!relations_.alone) return;
    const std::lock_guard lock(locks_[first_slot / block_]);
    merge_columns(kNegatives, space, width, first_anchor, first_slot);
    if (mixed_end > 0) merge_columns(kPositives, space, width, first_anchor, first_slot);
  }

  // Turns the keys of pairs that are not on a side into kNobody.
  template <Side Which>
  struct Admit {
    const Relations& relations;
    int64_t first_anchor, first_slot;

    FASTMINE_INLINE Ints operator()(int r, int v, Ints key) const {
      const int64_t anchor = first_anchor + r;
      if (anchor >= relations.anchor_count) return splat(kNobody);
      const auto [begin, end, own] = relations.anchors[anchor];
      const Ints slots = iota<int32_t>() + int32_t(first_slot + v * kInts);
      const Ints nobody = splat(kNobody);
      key = slots >= (relations.alone ? own : 0) ? (Which == kPositives ? ~key : key) : nobody;
      key = slots != own ? key : nobody;
      const auto same = (Vec<uint32_t>)(slots - begin) < uint32_t(end - begin);
      if (Which == kPositives) return same ? key : nobody;
      return same ? nobody : slots < int32_t(relations.ref_count) ? key : nobody;
    }
  };

  template <bool Symmetric, class Filter>
  static FASTMINE_INLINE void offer_tile(const FilterTile& products, const int32_t* row_terms,
                                         const Ints* column_terms, Podium<Ints>* rows,
                                         Podium<Ints>* columns, Filter admit) {
    Podium<Ints> column[kFilterVectors];
    FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) column[v] = columns[v];
    for (int r = 0; r < kTileRows; ++r) {
      Podium<Ints> row = rows[r];
      FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) {
        const Ints key =
            admit(r, v, column_terms[v] + row_terms[r] - (products[r][v] & ~kPlaceMask));
        row.offer(key);
        if (Symmetric) column[v].offer(key);
      }
      rows[r] = row;
    }
    FASTMINE_UNROLL for (int v = 0; v < kFilterVectors; ++v) columns[v] = column[v];
  }

  // A key's low bits are those of anchor + slot, so within a block either one gives the other.
  static int64_t entry(int32_t key, Side side, int64_t own, int64_t first_partner) {
    const int64_t partner = ((side == kPositives ? ~key : key) - own - first_partner) & kPlaceMask;
    return int64_t(uint64_t(key) << 32) | (first_partner + partner);
  }

  void merge_rows(Side side, const Workspace& space, int64_t begin, int64_t end,
                  int64_t first_anchor, int64_t first_slot) {
    for (int64_t r = begin; r < end; ++r) {
      Podium<int64_t> winners = winners_[2 * (first_anchor + r) + side];
      Podium<Ints> lanes = space.rows[side][r];
      if (!bits(lanes.place[0] < key_of(winners.place[kPlaces - 1]))) continue;
      FASTMINE_UNROLL for (int i = 0; i < kPlaces; ++i) {
        const int32_t key = lane_min(lanes.place[0]);
        winners.offer(entry(key, side, first_anchor + r, first_slot));
        const Ints taken = lanes.place[0] == key;
        for (int j = 0; j + 1 < kPlaces; ++j) {
          lanes.place[j] = taken ? lanes.place[j + 1] : lanes.place[j];
        }
      }
      winners_[2 * (first_anchor + r) + side] = winners;
    }
  }

  void merge_columns(Side side, const Workspace& space, int64_t width, int64_t first_anchor,
                     int64_t first_slot) {
    for (int64_t c = 0; c < width; ++c) {
      Podium<int64_t> winners = winners_[2 * (first_slot + c) + side];
      for (const Ints& keys : space.columns[side][c / kInts].place) {
        winners.offer(entry(keys[c % kInts], side, first_slot + c, first_anchor));
      }
      winners_[2 * (first_slot + c) + side] = winners;
    }
  }

  const Relations& relations_;
  const Quantized& quantized_;
  const int64_t block_;
  Buffer<Podium<int64_t>> winners_;
  std::unique_ptr<std::mutex[]> locks_;  // one for each block of anchors
};

}  // namespace fastmine
