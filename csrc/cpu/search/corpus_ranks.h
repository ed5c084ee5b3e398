// Retrieval's figures from one pass over the references.
//
// Each query's matches are measured and sorted first. The pass then counts the negatives between
// them. A negative is measured only if the filter leaves its place among the matches in doubt.
#pragma once

#include "corpus_scan.h"
#include "cpu/core/sort_order.h"
#include "rank_sums.h"

namespace fastmine {

template <class T>
class CorpusRanks {
 public:
  CorpusRanks(const Batch& batch, Layouts layouts, const int64_t* groups, const int64_t* ref_groups,
              const ThreadPool& pool)
      : batch_(batch), layouts_(layouts), groups_(groups), ref_groups_(ref_groups), pool_(pool) {}

  void write(double* sums) {
    for (int64_t first = 0; first < batch_.row_count;) {
      list_matches(first);
      const QueryBlock queries(batch_, layouts_.rows, first, matches_.size());
      sort_matches(queries);
      count_negatives(queries, sums + kRankEntries * first);
      first += queries.count;
    }
  }

 private:
  static constexpr int64_t kMostMatches = 1 << 22;  // of the queries that share a pass

  struct Matches {
    std::vector<int32_t> rows;
    std::vector<double> keys;
  };

  // Takes queries from `first` on, while their matches fit.
  void list_matches(int64_t first) {
    const int64_t most = std::min(queries_per_pass(batch_, 0), batch_.row_count - first);
    matches_.clear();
    int64_t done = 0, total = 0;
    while (done < most && total < kMostMatches) {
      matches_.resize(std::min<int64_t>(done + pool_.size, most));
      auto list = [&](int64_t task, int) {
        matches_[done + task].rows = matching_rows(first + done + task);
      };
      pool_.sized_for(4.0 * batch_.ref_count).run(matches_.size() - done, list, 1, 1);
      while (done < std::ssize(matches_) && total < kMostMatches)
        total += matches_[done++].rows.size();
    }
    matches_.resize(done);
  }

  std::vector<int32_t> matching_rows(int64_t query) const {
    const int64_t own = own_row(batch_, query);
    std::vector<int32_t> rows;
    each_sharing_a_label(batch_, query, [&](int64_t row) {
      if (row != own && (!groups_ || ref_groups_[row] != groups_[query])) rows.push_back(row);
    });
    return rows;
  }

  void sort_matches(const QueryBlock& queries) {
    auto sort = [&](int64_t query, int) {
      const StoredRows<T> refs(batch_, batch_.refs ? batch_.refs : batch_.rows, layouts_.refs);
      auto& [rows, keys] = matches_[query];
      const int64_t count = rows.size();
      Buffer<double> measured(count + kDoubles, kInfinity<double>);
      for (int64_t i = 0; i < count; ++i) measured[i] = queries.key(query, refs.read(rows[i]));
      std::vector<int32_t> order(count);
      sort_order(measured.data(), count, order.data());
      keys.resize(count);
      for (int64_t i = 0; i < count; ++i) keys[i] = measured[order[i]], order[i] = rows[order[i]];
      rows = std::move(order);
    };
    pool_.run(queries.count, sort, 1, 1);
  }

  // How many of the query's matches come before a negative.
  template <class Pair>
  FASTMINE_INLINE int64_t place_of(const Pair& pair) const {
    const auto& [rows, keys] = matches_[pair.query];
    const int64_t count = keys.size();
    const auto [low, high] = pair.range();
    int64_t place = count_below(keys.data(), count, low);
    if (place == count || keys[place] > high) return place;
    const double key = pair.key();
    place += count_below(keys.data() + place, count - place, key);
    if (place == count || keys[place] != key) return place;
    const int64_t tied = std::upper_bound(&keys[place], keys.data() + count, key) - &keys[place];
    return place + count_below(rows.data() + place, tied, pair.row);
  }

  void count_negatives(const QueryBlock& queries, double* sums) const {
    const CorpusScan<T> scan(queries, layouts_.refs, pool_);
    std::vector<int64_t> starts{0};
    for (const Matches& own : matches_) starts.push_back(starts.back() + own.rows.size() + 1);
    const int64_t bins = starts.back();
    // Threads share counters if there are too many to copy. They then seldom meet at one.
    const int copies = std::clamp<int64_t>(4 * kMostMatches / bins, 1, scan.pool.size);
    Buffer<int32_t> counts(copies * bins, 0);
    scan.run([&](const auto& pair, int worker) {
      const int64_t bin = starts[pair.query] + place_of(pair);
      if (copies == scan.pool.size) {
        ++counts[worker * bins + bin];
      } else {
        __atomic_fetch_add(counts + worker % copies * bins + bin, 1, __ATOMIC_RELAXED);
      }
      const std::vector<double>& keys = matches_[pair.query].keys;
      return keys.empty() ? -kInfinity<double> : keys.back();
    });
    for (int copy = 1; copy < copies; ++copy) {
      for (int64_t bin = 0; bin < bins; ++bin) counts[bin] += counts[copy * bins + bin];
    }
    for (int64_t q = 0; q < queries.count; ++q) {
      const int64_t count = matches_[q].rows.size();
      write_rank_sums(count, 0, count, counts + starts[q], sums + kRankEntries * q);
    }
  }

  const Batch& batch_;
  const Layouts layouts_;
  const int64_t *groups_, *ref_groups_;
  const ThreadPool& pool_;
  std::vector<Matches> matches_;  // for each query of the pass
};

}  // namespace fastmine
