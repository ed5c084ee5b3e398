// Pairs of an anchor and a positive, in doubles.
//
// A trained network puts positives so close together that floats cannot tell their similarities
// apart. They are few, so they are left out of the tiles and measured here. A group is a few rows
// of one side that have the same partners on the other, which makes its work a small matrix
// product. Each group gathers only its own rows' gradients, so no two tasks write to one place.
// With multi-hot labels a group is one row, and reads its partners where they lie.
#pragma once

#include <vector>

#include "cpu/core/weighted_rows.h"
#include "unit_rows.h"

namespace fastmine {

constexpr int64_t kGroupRows = 48, kChunk = 48, kMostKeptPairs = 6 << 20;

struct Group {
  int32_t first, count;    // its slots
  int32_t begin, end;      // its partners' slots, unless the labels are multi-hot
  double* kept = nullptr;  // room for its pairs' similarities
  bool mirrored = false;   // whether that is its whole class's, and holds a triangle of chunks
};

// The groups among the anchors [first, last), or among the references that are positives of any.
inline std::vector<Group> find_groups(const Relations& relations, int64_t first, int64_t last,
                                      bool of_refs) {
  std::vector<Group> groups;
  const int32_t most = relations.multi_hot() ? 1 : kGroupRows, offset = relations.first_anchor;
  auto cut = [&](int32_t begin, int32_t end, int32_t partners_begin, int32_t partners_end) {
    for (; begin < end; begin += most)
      groups.push_back({begin, std::min(most, end - begin), partners_begin, partners_end});
  };
  if (of_refs && relations.multi_hot()) return cut(0, relations.ref_count, 0, 0), groups;
  for (int64_t next = first; first < last; first = next) {
    const auto [begin, end, own] = relations.anchors[first];
    while (next < last && relations.anchors[next].begin == begin &&
           relations.anchors[next].end == end)
      ++next;
    of_refs ? cut(begin, end, offset + first, offset + next)
            : cut(offset + first, offset + next, begin, end);
  }
  return groups;
}

// Gives the groups room to keep their similarities for the second pass, unless that takes too much.
inline Buffer<double> make_room(std::vector<Group>& groups, bool alone) {
  auto is_mirrored = [&](const Group& group) { return alone && group.end - group.begin > kChunk; };
  // A class's triangle is counted with its last group.
  auto size = [&](const Group& group) -> int64_t {
    const int64_t partners = group.end - group.begin, chunks = ceil_div(partners, kChunk);
    if (!is_mirrored(group)) return group.count * round_up(partners, kDoubles);
    return group.first + group.count == group.end ? chunks * (chunks + 1) / 2 * kChunk * kChunk : 0;
  };
  int64_t total = 0;
  for (const Group& group : groups) total += size(group);
  if (total == 0 || total > kMostKeptPairs) return {};
  Buffer<double> room(total);
  for (double* next = room; Group& group : groups)
    group.kept = std::exchange(next, next + size(group)), group.mirrored = is_mirrored(group);
  return room;
}

// One thread's view of a group, and of its partners a chunk at a time.
template <class T>
class GroupPairs {
 public:
  GroupPairs(const UnitRows<T>& rows, bool of_refs)
      : rows_(rows),
        of_refs_(of_refs),
        width_(rows.padded_width),
        points_((2 * kGroupRows + kChunk) * width_),
        listed_(rows.multi_hot() ? std::max(rows.anchor_count, rows.ref_count) : 0),
        widened_(rows.multi_hot() * (kChunk + 1) * width_) {}

  // Calls body() for each chunk, from partner number `first` on.
  template <class Body>
  void each_chunk(const Group& next, Body body, int64_t first = 0) {
    group = next;
    std::iota(partners, partners + group.count, group.first);
    rows_.write_exact(partners, group.count, own(0));
    const int64_t total = !rows_.multi_hot() ? group.end - group.begin
                          : of_refs_ ? rows_.anchors_sharing_a_label(group.first, listed_)
                                     : rows_.positives(group.first - rows_.first_anchor, listed_);
    summed_ = false;
    for (done_ = first; done_ < total; done_ += kChunk) {
      ThreadPool::stop_if_asked();
      count = std::min(kChunk, total - done_), partner_points_ = nullptr;
      for (int64_t p = 0; p < count; ++p) {
        partners[p] = rows_.multi_hot() ? listed_[done_ + p] : group.begin + done_ + p;
        if (!rows_.multi_hot()) continue;
        const Point<T> point = rows_.point(partners[p], widened_ + (p + 1) * width_);
        listed_rows_[p] = point.x, listed_scales_[p] = point.scale;
      }
      body();
    }
  }

  // Measures and keeps a mirrored group's part of its class's triangle.
  void measure_triangle(const Group& next, double sign) {
    if (next.mirrored)
      each_chunk(next, [&] { measure(sign), keep(false); }, next.first - next.begin);
  }

  // Sets `values` to sign·s, and to −∞ for an anchor's own row and up to the end of the last
  // vector. A pair gets the same bits from either side.
  __attribute__((noinline)) void measure(double sign) {
    auto write = [&](int64_t r, int64_t p, V s) FASTMINE_INLINE_LAMBDA {
      store(values[r] + p,
            iota<double>() < double(count - p) ? sign * s : splat(-kInfinity<double>));
    };
    if (rows_.multi_hot()) {
      const Point<T> u = rows_.point(group.first, widened_);
      return each_product<1>(
          [&](int64_t) { return u.x; }, [&](int64_t p) { return listed_rows_[p]; }, rows_.width,
          [&](int64_t r, int64_t p, V product) FASTMINE_INLINE_LAMBDA {
            const V mine = splat(u.scale), theirs = load_first(listed_scales_ + p, count - p);
            write(r, p, product * vmax(mine, theirs) * vmin(mine, theirs));
          });
    }
    prepare_partners();
    each_product<3>([&](int64_t r) { return own(r); }, [&](int64_t p) { return partner(p); },
                    width_, write);
    for (int64_t a = 0; a < (of_refs_ ? count : group.count); ++a) {
      const int64_t slot = of_refs_ ? partners[a] : group.first + a;
      const int64_t own = rows_.anchors[slot - rows_.first_anchor].own;
      const int64_t at = own - (of_refs_ ? group.first : partners[0]);
      if (0 <= at && at < (of_refs_ ? group.count : count))
        (of_refs_ ? values[at][a] : values[a][at]) = -kInfinity<double>;
    }
  }

  // Copies `values` to the group's room, or back.
  void keep(bool back) {
    const int64_t length = round_up(count, kDoubles);
    int64_t place = done_ * group.count;
    if (group.mirrored) {
      const int64_t mine = (group.first - group.begin) / kChunk, theirs = done_ / kChunk;
      const int64_t last = std::max(mine, theirs);
      place = (last * (last + 1) / 2 + std::min(mine, theirs)) * kChunk * kChunk;
      if (theirs < mine) return read_transposed(group.kept + place);
    }
    double* kept = group.kept + place;
    for (int64_t r = 0; r < group.count; ++r, kept += length) {
      for (int64_t p = 0; p < length; p += kDoubles)
        back ? store(values[r] + p, load(kept + p)) : store(kept + p, load(values[r] + p));
    }
  }

  // Adds the chunk's partners to `sum`, with `values` for weights.
  void add_partners() {
    const bool add = std::exchange(summed_, true);
    if (rows_.multi_hot()) {
      for (int64_t p = 0; p < count; ++p) values[0][p] *= listed_scales_[p];
      return add_to_one_row(0, add, [&](int64_t p) { return listed_rows_[p]; }, rows_.width);
    }
    prepare_partners();
    if (std::min<int64_t>(group.count, count) > 2) {
      return weighted_rows<double>({own(kGroupRows), width_}, add,
                                   {values[0], group.count, kChunk, count, 1},
                                   {partner_points_, width_}, width_);
    }
    for (int64_t r = 0; r < group.count; ++r)
      add_to_one_row(r, add, [&](int64_t p) { return partner(p); }, width_);
  }

  double* own(int64_t r) const { return points_ + r * width_; }
  const double* partner(int64_t p) const { return partner_points_ + p * width_; }
  const double* sum(int64_t r) const {
    if (!summed_) std::fill_n(own(kGroupRows + r), width_, 0.0);
    return own(kGroupRows + r);
  }

  Group group;
  int64_t count;                      // of the chunk's partners
  int32_t partners[kChunk];           // their slots
  double values[kGroupRows][kChunk];  // for each pair

 private:
  using V = Vec<double>;
  static_assert(kGroupRows == kChunk);

  void prepare_partners() {
    if (partner_points_) return;
    // Without references, one chunk of a class is the group itself.
    const bool same = partners[0] == group.first && count == group.count;
    partner_points_ = same ? own(0) : own(2 * kGroupRows);
    if (!same) rows_.write_exact(partners, count, partner_points_);
  }

  // Calls found(r, p, products) for each of the group's rows, and each vector of partners.
  template <int MostRows, class Mine, class Theirs, class Found>
  FASTMINE_INLINE void each_product(Mine mine, Theirs theirs, int64_t width, Found found) const {
    for (int64_t p = 0; p < count; p += kDoubles) {
      decltype(theirs(0)) from[kDoubles];
      for (int lane = 0; lane < kDoubles; ++lane)
        from[lane] = theirs(std::min(p + lane, count - 1));
      for (int64_t first = 0; first < group.count; first += MostRows) {
        with_count<MostRows>(group.count - first, [&](auto rows) FASTMINE_INLINE_LAMBDA {
          constexpr int kCount = rows;
          V sums[kCount][kDoubles] = {};
          each_vector<kDoubles>(width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
            V u[kCount];
            FASTMINE_UNROLL for (int r = 0; r < kCount; ++r) u[r] =
                load_as<double>(mine(first + r) + i, n);
            FASTMINE_UNROLL for (int lane = 0; lane < kDoubles; ++lane) {
              const V v = load_as<double>(from[lane] + i, n);
              FASTMINE_UNROLL for (int r = 0; r < kCount; ++r) sums[r][lane] =
                  fma(u[r], v, sums[r][lane]);
            }
          });
          FASTMINE_UNROLL for (int r = 0; r < kCount; ++r) {
            found(first + r, p,
                  fold_each(sums[r], [](V a, V b) { return even_lanes(a, b) + odd_lanes(a, b); }));
          }
        });
      }
    }
  }

  // A product with too few rows for a tile.
  template <class Theirs>
  FASTMINE_INLINE void add_to_one_row(int64_t r, bool add, Theirs theirs, int64_t width) {
    constexpr int kVectors = 8;
    double* out = own(kGroupRows + r);
    if (!add) std::fill_n(out, width_, 0.0);
    each_vector<kVectors * kDoubles>(width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
      V sums[kVectors] = {};
      auto each_part = [&](auto body) FASTMINE_INLINE_LAMBDA {
        FASTMINE_UNROLL for (int v = 0; v < kVectors; ++v) {
          if (v * kDoubles < n) body(sums[v], i + v * kDoubles, n - v * kDoubles);
        }
      };
      for (int64_t p = 0; p < count; ++p) {
        each_part([&](V& sum, int64_t at, int64_t left) FASTMINE_INLINE_LAMBDA {
          sum = fma(splat(values[r][p]), load_as<double>(theirs(p) + at, left), sum);
        });
      }
      each_part([&](V& sum, int64_t at, int64_t)
                    FASTMINE_INLINE_LAMBDA { store(out + at, load(out + at) + sum); });
    });
  }

  // Reads `values` from what an earlier, and so full, group of the class kept.
  void read_transposed(const double* kept) {
    const int64_t length = round_up(group.count, kDoubles);
    for (int64_t p = 0; p < kChunk; p += kDoubles) {
      for (int64_t r = 0; r < length; r += kDoubles) {
        transpose_block(kept + p * length + r, length, kDoubles, kDoubles,
                        [&](int k, V line) { store(values[r + k] + p, line); });
      }
    }
  }

  const UnitRows<T>& rows_;
  const bool of_refs_;
  const int64_t width_;
  Buffer<double> points_;  // the group's rows, their sums, and the chunk's rows
  // Only for multi-hot labels: all the partners, room to widen rows, and the chunk's points.
  Buffer<int32_t> listed_;
  Buffer<T> widened_;
  const T* listed_rows_[kChunk];
  double listed_scales_[kChunk];
  double* partner_points_;  // null until they are needed
  int64_t done_;            // partners before the chunk
  bool summed_;
};

// Calls body(pairs, group) for each group.
template <class T, class Body>
void each_group(const UnitRows<T>& rows, const std::vector<Group>& groups, bool of_refs,
                Body body) {
  auto run = [&](int64_t begin, int64_t end, int) {
    GroupPairs<T> pairs(rows, of_refs);
    for (int64_t i = begin; i < end; ++i) body(pairs, groups[i]);
  };
  rows.pool.run_ranges(groups.size(), groups.size() / (8 * rows.pool.size) + 1, run, 0, 1);
}

}  // namespace fastmine
