// The gradient of a loss whose weights are made a block of whole rows at a time.
//
// Blocks are added in their own order, whichever thread made them, so the result does not depend on
// the number of threads.
#pragma once

#include <optional>
#include <vector>

#include "cpu/distances/weight_block.h"
#include "totals.h"

namespace fastmine {

template <class T>
class DenseGradient {
 public:
  // What one task fills in. Only a swapped cost uses more than the anchors' block.
  struct Work {
    WeightBlock<T> anchors;
    std::optional<WeightBlock<T>> positives;
    std::vector<Edge> edges;
    Totals totals[kBlockRows];
  };

  // With symmetric weights, columns gain just what rows do, and the caller may double that instead.
  DenseGradient(const DistanceRows<T>& rows, const GradientOutput<T>& output, bool with_columns)
      : rows_(rows),
        points_(rows.points),
        output_(output),
        with_columns_(with_columns),
        first_slot_(output.first_slot(points_)),
        slots_(output.rows ? points_.slot_count - first_slot_ : 0),
        gradient_(slots_ * rows.stride) {
    points_.row_pool(slots_).run_ranges(
        slots_, points_.rows_per_task(), [&](int64_t begin, int64_t end, int) {
          std::fill(gradient_ + begin * rows.stride, gradient_ + end * rows.stride, T(0));
        });
  }

  // Runs fill(task, work) for each task, a few at a time, and then done(work) in order.
  template <class Fill, class Done>
  void run(int64_t tasks, int blocks_each, Fill fill, Done done) {
    const ThreadPool pool = points_.pair_pool(points_.anchor_count);
    const int64_t bytes_each = blocks_each * 2 * kBlockRows * rows_.row_stride * sizeof(T);
    const int64_t room = std::max<int64_t>(kMostRowBytes / bytes_each, 2);
    const int64_t at_once =
        std::min({tasks, room, int64_t{pool.size} * (room >= 2 * pool.size ? 2 : 1)});
    std::vector<Work> works;
    works.reserve(at_once);
    for (int64_t i = 0; i < at_once; ++i) {
      works.push_back({WeightBlock<T>(rows_), {}, {}, {}});
      if (blocks_each == 2) works.back().positives.emplace(rows_);
    }

    for (int64_t first = 0; first < tasks; first += at_once) {
      const int64_t count = std::min(at_once, tasks - first);
      auto make = [&](int64_t i, int) {
        Work& work = works[i];
        work.edges.clear();
        fill(first + i, work);
        if (slots_) work.anchors.sum_row_gradients();
        if (slots_ && work.positives && first_slot_ == 0) work.positives->sum_row_gradients();
      };
      pool.run(count, make, double(first) / tasks, double(first + count) / tasks);
      for (int64_t i = 0; i < count; ++i) done(works[i]);
      if (slots_) collect(works.data(), count, pool);
    }
  }

  void write(double factor) {
    points_.row_pool(slots_).run_ranges(
        slots_, points_.rows_per_task(), [&](int64_t begin, int64_t end, int) {
          for (int64_t i = begin; i < end; ++i) {
            if (!points_.holds_row(first_slot_ + i)) continue;
            write_gradient(rows_, first_slot_ + i, gradient_ + i * rows_.stride, output_, factor);
          }
        });
  }

 private:
  void collect(const Work* works, int64_t count, const ThreadPool& pool) {
    const bool columns = with_columns_ && first_slot_ == 0;
    // Each thread takes a stretch of slots, and goes through the works in order.
    const int64_t step = round_up(ceil_div(slots_, 2 * pool.size), kTileColumns);
    pool.sized_for(columns ? kInfinity<double> : 0)
        .run_ranges(slots_, step, [&](int64_t begin, int64_t end, int) {
          for (const Work* work = works; work != works + count; ++work) {
            for (int64_t i = begin; i < end; i += kTileColumns) {
              T* sums = gradient_ + i * rows_.stride;
              work->anchors.add_to(sums, first_slot_ + i, columns);
              if (work->positives && columns) work->positives->add_to(sums, i, true);
            }
            auto add = [&](int64_t slot, int64_t other, double slope) {
              if (slot < begin || slot >= end) return;
              points_.add_gradient(gradient_ + slot * rows_.stride, slot, other, slope);
            };
            for (size_t e = 0; columns && e < work->edges.size(); ++e) {
              const Edge& edge = work->edges[e];
              add(edge.first, edge.second, edge.slope), add(edge.second, edge.first, edge.slope);
            }
          }
        });
  }

  const DistanceRows<T>& rows_;
  const Points<T>& points_;
  const GradientOutput<T> output_;
  const bool with_columns_;
  const int64_t first_slot_, slots_;
  Buffer<T> gradient_;
};

}  // namespace fastmine
