// One pass over a batch's rows, for their sizes and for the anchors' mean and spread.
//
// The caller gives each row as its offset z from some origin among the rows, which keeps the
// variance from cancelling.
#pragma once

#include "point.h"
#include "relations.h"

namespace fastmine {

struct RowSize {
  double square;     // a squared length
  bool fits = true;  // whether the caller can work with the row in floats
};

struct Survey {
  double largest[2] = {};  // the largest finite `square` of a separate reference, and of an anchor
  bool finite = true, fits = true;
  double mean_square = 0, variance = 0;  // of the anchors' z
  Buffer<double> mean;                   // of their z, padded to whole vectors of W

  double spread() const { return finite ? std::sqrt(std::max(0.0, variance)) : NAN; }
};

// measure(slot, add) returns the row's size. It calls add(z) for an anchor, and may for a
// reference, where z(start, count) gives a vector of W; that returns |z|². Up to `run` rows are
// summed in W.
template <class W, class Measure>
Survey survey_rows(const Relations& relations, int64_t width, int64_t run, const ThreadPool& pool,
                   Measure measure) {
  const int64_t step = std::max(run, ceil_div(relations.slot_count, 256));
  const int64_t tasks = ceil_div(relations.slot_count, step), padded = round_up(width, kLanes<W>);
  struct Part {
    double largest[2] = {}, anchor_squares = 0;
    bool finite = true, fits = true;
  };
  Buffer<Part> parts(tasks);
  Buffer<double> task_sums(tasks * padded);
  pool.run_ranges(relations.slot_count, step, [&](int64_t begin, int64_t end, int) {
    Part part;
    const Buffer<W> run_sums(padded);
    W* const sums = run_sums;
    double* totals = task_sums + begin / step * padded;
    std::fill_n(totals, padded, 0.0);
    for (int64_t first = begin; first < end; first += run) {
      std::fill_n(sums, padded, W(0));
      for (int64_t slot = first; slot < std::min(end, first + run); ++slot) {
        if (!relations.holds_row(slot)) continue;
        const bool is_anchor = slot >= relations.first_anchor;
        const RowSize size = measure(slot, [&](auto offset) FASTMINE_INLINE_LAMBDA {
          const double square = sum_squares<W>(width, [&](int64_t i, int64_t n) {
            const Vec<W> z = offset(i, n);
            if (is_anchor) store(sums + i, load(sums + i) + z);
            return z;
          });
          if (is_anchor) part.anchor_squares += square;
          return square;
        });
        part.finite &= std::isfinite(4 * size.square);  // or a distance could overflow
        part.fits &= size.fits;
        if (std::isfinite(size.square))
          part.largest[is_anchor] = std::max(part.largest[is_anchor], size.square);
      }
      for (int64_t i = 0; i < padded; i += kDoubles)
        store(totals + i, load(totals + i) + load_as<double>(sums + i));
    }
    parts[begin / step] = part;
  });

  Survey all{.mean = Buffer<double>(padded)};
  for (const Part* part = parts; part != parts + tasks; ++part) {
    all.finite &= part->finite, all.fits &= part->fits, all.mean_square += part->anchor_squares;
    for (int side : {0, 1}) all.largest[side] = std::max(all.largest[side], part->largest[side]);
  }
  all.mean_square /= relations.anchor_count;
  all.variance = all.mean_square - sum_squares(padded, [&](int64_t i, int64_t) {
                   Vec<double> sum{};
                   for (int64_t task = 0; task < tasks; ++task)
                     sum += load(task_sums + task * padded + i);
                   store(all.mean + i, sum / double(relations.anchor_count));
                   return load(all.mean + i);
                 });
  return all;
}

}  // namespace fastmine
