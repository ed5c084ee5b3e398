// Lists a rule's triplets: one pass counts each anchor's, and a second writes them in place.
#pragma once

#include "triplet_rows.h"

namespace fastmine {

template <class T>
void list_rule(const Points<T>& points, const TripletRule& rule,
               const std::function<int64_t*(int64_t)>& allocate) {
  if (rule.mining == Mining::kExtremes) throw std::invalid_argument("extremes are not listed");
  const DistanceRows<T> rows(points);
  const int64_t count = points.anchor_count;
  const bool semihard = rule.mining == Mining::kSemihard;
  const bool needs_distances = !semihard && (std::isfinite(rule.low) || std::isfinite(rule.high));

  Buffer<int64_t> starts(count + 1, 0);  // by the caller's row
  if (needs_distances) {
    auto make_counter = [&](const AnchorRow<T>& row) {
      return [&, triplets = TripletRows<T>(row, rule), weights = Buffer<T>(row.length)]() mutable {
        if (!row.positives || !row.negatives) return;
        starts[points.anchor_row(row.anchor) + 1] = triplets.band(weights).mined;
      };
    };
    for_each_row(rows, nullptr, count, make_counter, 0, 0.5);
  } else {
    auto count_range = [&](int64_t begin, int64_t end, int) {
      Buffer<int32_t> slots(points.ref_count + 1);
      for (int64_t a = begin; a < end; ++a) {
        const int64_t positives = points.positives(a, slots),
                      negatives = points.negative_count(a, positives);
        starts[points.anchor_row(a) + 1] = positives * (semihard ? negatives > 0 : negatives);
      }
    };
    points.row_pool(count).run_ranges(count, kBlockRows, count_range, 0, 0.01);
  }
  std::partial_sum(starts + 0, starts + count + 1, starts + 0);
  const int64_t total = starts[count];
  int64_t* out = allocate(total);
  prefer_large_pages(out, 3 * total * sizeof(int64_t));

  auto make_writer = [&](const AnchorRow<T>& row) {
    return [&, triplets = TripletRows<T>(row, rule),
            by_row = Buffer<T>(row.length, kInfinity<T>)]() mutable {
      const int64_t anchor = points.anchor_row(row.anchor), first = starts[anchor],
                    last = starts[anchor + 1];
      if (first == last) return;
      std::fill(out + first, out + last, anchor);
      int64_t *positives = out + total, *negatives = out + 2 * total, at = first;
      const int32_t* picks = semihard ? triplets.semihard_negatives() : nullptr;
      for (int64_t j = 0; !semihard && j < points.ref_count; ++j)
        by_row[points.row_of[j]] = row.to_negatives[j];
      for (int64_t p = 0; p < row.positives; ++p) {
        const int64_t from = at;
        if (semihard) negatives[at++] = points.row_of[picks[p]];
        const T low = triplets.low_end(row.to_positives[p]),
                high = triplets.high_end(row.to_positives[p]);
        for (int64_t j = 0; !semihard && j < row.length; j += kLanes<T>) {
          const Vec<T> d = load(by_row + j);
          each_bit(bits(d >= low) & bits(d < high), [&](int bit) { negatives[at++] = j + bit; });
        }
        std::fill(positives + from, positives + at, points.row_of[row.positive_slots[p]]);
      }
    };
  };
  for_each_row(rows, nullptr, count, make_writer, needs_distances ? 0.5 : 0.01, 1);
}

}  // namespace fastmine
