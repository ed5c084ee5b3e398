// One pass of some queries over the references, which are read where they lie and never copied.
//
// A few references at a time are rounded, and multiplied with all the queries. A collector gets the
// negatives that corpus_filter.h cannot rule out, and measures them in doubles. So no result
// depends on the filter or on the threads, and memory does not grow with the references.
#pragma once

#include <optional>
#include <vector>

#include "candidates.h"
#include "corpus_filter.h"

namespace fastmine {

// The most queries that share a pass, if a collector keeps `kept` doubles' worth for each.
inline int64_t queries_per_pass(const Batch& batch, int64_t kept) {
  const int64_t most = std::clamp<int64_t>((1 << 21) / (batch.width + kept), kFilterPanel, 4096);
  return ceil_div(batch.row_count, ceil_div(batch.row_count, most));
}

template <class T>
class CorpusScan {
 public:
  // What a collector is given: a query, and one of its negatives.
  struct Pair {
    const CorpusScan& scan;
    int64_t query;
    int32_t row;
    Point<T> point;
    const CorpusFilter::Rounded* rounded = nullptr;
    int32_t product = 0;

    double key() const { return scan.queries_.key(query, point); }
    CorpusFilter::Range range() const {
      return rounded ? scan.filter_->range(query, *rounded, product) : CorpusFilter::Range{};
    }
  };

  CorpusScan(const QueryBlock& queries, Layout layout, const ThreadPool& whole_pool)
      : pool(whole_pool.sized_for(double(queries.batch.ref_count) * (queries.count + 16) *
                                  (queries.batch.width + 16) / 8)),
        queries_(queries),
        batch_(queries.batch),
        layout_(layout),
        group_(kTileRows * std::clamp<int64_t>(4096 / batch_.width, 1, kMostGroup / kTileRows)),
        near_(queries.count, -kInfinity<float>) {
    if (queries.count > kMostUnfiltered) filter_.emplace(queries);
    const Beyond<double> beyond(batch_);
    for (int64_t q = 0; filter_ && beyond && q < queries.count; ++q) {
      const int64_t row = queries.first + q;
      filter_->set_nearest(near_, q,
                           batch_.metric == Metric::kDot ? beyond[row] : beyond.lengths(row).first);
    }
  }

  // Calls collect(pair, worker) for every pair that may count. It returns the greatest key that
  // can still count for that query, or −∞ if no later row can. A worker meets its rows in order.
  template <class Collect>
  void run(Collect collect) const {
    std::vector<Worker> workers;
    for (int i = 0; i < pool.size; ++i) workers.push_back(make_worker());
    const int64_t groups = std::clamp<int64_t>(batch_.ref_count / (16 * pool.size * group_), 1,
                                               ceil_div(1 << 12, queries_.count + 16));
    auto scan_range = [&](int64_t begin, int64_t end, int number) {
      auto visit = [&](const Pair& pair) FASTMINE_INLINE_LAMBDA { return collect(pair, number); };
      if (!filter_) return measure_all(begin, end, workers[number], visit);
      for (int64_t top = begin; top < end; top += group_)
        sift(top, std::min(group_, end - top), workers[number], visit);
    };
    const double done = queries_.first, all = batch_.row_count;
    pool.run_ranges(batch_.ref_count, groups * group_, scan_range, done / all,
                    (done + queries_.count) / all);
  }

  const ThreadPool pool;

 private:
  // For so few queries, measuring a row takes no longer than rounding it.
  static constexpr int64_t kMostUnfiltered = 3;
  static constexpr int64_t kMostGroup = 16 * kTileRows;

  struct Worker {
    StoredRows<T> refs;
    Buffer<double> farthest;  // for each query, what `collect` last returned
    CorpusFilter::Bounds far;
    Buffer<float> scratch;
    Buffer<int32_t> integers;
  };

  Worker make_worker() const {
    return {{batch_, batch_.refs ? batch_.refs : batch_.rows, layout_, group_},
            {queries_.count, kInfinity<double>},
            CorpusFilter::Bounds(queries_.count, kInfinity<float>),
            {filter_ ? kTileRows * filter_->padded_width : 0, 0},
            Buffer<int32_t>(filter_ ? group_ * filter_->stride : 0)};
  }

  FASTMINE_INLINE bool is_negative(int64_t query, int64_t row) const {
    const int64_t anchor = queries_.first + query;
    return row != own_row(batch_, anchor) && !share_a_label(batch_, anchor, row);
  }

  template <class Visit>
  void measure_all(int64_t begin, int64_t end, Worker& worker, Visit visit) const {
    for (int32_t row = begin; row < end; ++row) {
      const Point<T> point = worker.refs.read(row);
      for (int64_t q = 0; q < queries_.count; ++q) {
        const Pair pair{*this, q, row, point};
        if (pair.key() <= worker.farthest[q] && is_negative(q, row))
          worker.farthest[q] = visit(pair);
      }
    }
  }

  // Reads and rounds `count` references of the group at `top`, from its `start`-th on.
  void round_tile(int64_t top, int64_t start, int count, Worker& worker, Point<T>* points,
                  CorpusFilter::Rounded* rounded) const {
    const CorpusFilter& filter = *filter_;
    CorpusFilter::Centred sums[kTileRows];
    for (int64_t r = start; r < start + count; ++r) points[r] = worker.refs.read(top + r, r);
    for (int i = 0; i < count; ++i)
      sums[i] = filter.centre(points[start + i], worker.scratch + i * filter.padded_width);
    for (int i = 0; i < count; ++i) {
      const int64_t r = start + i;
      rounded[r] = filter.round(sums[i], queries_.has_no_direction(points[r]),
                                worker.scratch + i * filter.padded_width,
                                worker.integers + r * filter.stride);
      // Measuring refuses a row that is not finite, even if it is no query's negative.
      if (std::isnan(rounded[r].step)) queries_.key(0, points[r]);
    }
  }

  template <class Visit>
  void sift(int64_t top, int64_t height, Worker& worker, Visit visit) const {
    Point<T> points[kMostGroup];
    CorpusFilter::Rounded rounded[kMostGroup];
    const int32_t* rows[kMostGroup];
    for (int64_t r = 0; r < height; ++r) rows[r] = worker.integers + r * filter_->stride;
    for (int64_t start = 0; start < height; start += kTileRows) {
      round_tile(top, start, std::min<int64_t>(kTileRows, height - start), worker, points, rounded);
    }
    std::fill(rows + height, rows + round_up(height, kTileRows), rows[0]);

    for (int64_t first = 0; first < queries_.count; first += kFilterPanel) {
      const int64_t count = std::min<int64_t>(kFilterPanel, queries_.count - first);
      for (int64_t start = 0; start < height; start += kTileRows) {
        const int tile_rows = std::min<int64_t>(kTileRows, height - start);
        FilterTile tile;
        uint64_t possible[kTileRows];
        with_count<kFilterVectors>(ceil_div(count, kInts), [&](auto vectors) {
          filter_->multiply<vectors>(rows + start, first, tile);
          for (int r = 0; r < tile_rows; ++r) {
            const auto& ref = rounded[start + r];
            uint64_t out = filter_->ruled_out<vectors, true>(worker.far, first, ref, tile[r]);
            if (batch_.beyond)
              out |= filter_->ruled_out<vectors, false>(near_, first, ref, tile[r]);
            possible[r] = ~out & ~uint64_t{0} >> (64 - count);
          }
        });
        for (int r = 0; r < tile_rows; ++r) {
          const int32_t row = top + start + r;
          each_bit(possible[r], [&](int bit) {
            const int64_t q = first + bit;
            if (!is_negative(q, row)) return;
            const int32_t product = tile[r][bit / kInts][bit % kInts];
            tighten(worker, q,
                    visit({*this, q, row, points[start + r], rounded + start + r, product}));
          });
        }
      }
    }
  }

  FASTMINE_INLINE void tighten(Worker& worker, int64_t query, double farthest) const {
    if (farthest == std::exchange(worker.farthest[query], farthest)) return;
    if (farthest == -kInfinity<double>) {
      worker.far.levels[query] = farthest;
    } else {
      filter_->set_farthest(worker.far, query, farthest);
    }
  }

  const QueryBlock& queries_;
  const Batch& batch_;
  const Layout layout_;
  const int64_t group_;  // references that are rounded together, and share a panel's stay in cache
  std::optional<CorpusFilter> filter_;
  CorpusFilter::Bounds near_;
};

}  // namespace fastmine
