// Rows that are read where they lie: of any type, any distance apart, and perhaps on a disk.
#pragma once

#include "api.h"
#include "cpu/core/calls.h"
#include "cpu/core/point.h"
#include "cpu/core/widen.h"

namespace fastmine {

// T is double for rows of doubles, and float for all others.
template <class T>
class StoredRows {
 public:
  // The points of `places` rows can be in use at once.
  StoredRows(const Batch& batch, const void* data, Layout layout, int64_t places = 1)
      : data_(data),
        layout_(layout),
        width_(batch.width),
        padded_(round_up(width_, kLanes<T>)),
        normalize_(batch.normalize),
        widened_(is_half(layout.storage) * places * padded_) {}

  FASTMINE_INLINE Point<T> read(int64_t row, int64_t place = 0) const {
    T* scratch = widened_ + is_half(layout_.storage) * place * padded_;
    return Point<T>::of(elements(data_, layout_.storage, row * layout_.stride, width_, scratch),
                        width_, normalize_);
  }

 private:
  const void* data_;
  const Layout layout_;
  const int64_t width_, padded_;
  const bool normalize_;
  Buffer<T> widened_;
};

// A run of the batch's rows, as points in doubles.
class QueryBlock {
 public:
  QueryBlock(const Batch& batch, Layout layout, int64_t first, int64_t count)
      : batch(batch),
        first(first),
        count(count),
        stride_(round_up(batch.width, kDoubles)),
        points_(count * stride_),
        is_zero_(count) {
    layout.storage == Storage::kFloat64 ? read<double>(layout) : read<float>(layout);
  }

  const double* operator[](int64_t query) const { return points_ + query * stride_; }

  // Under the cosine, a zero row is at a right angle to every row but another zero row.
  bool has_no_direction(int64_t query) const { return is_zero_[query]; }
  template <class T>
  bool has_no_direction(Point<T> point) const {
    return batch.metric == Metric::kCosine && point.scale == 0;
  }

  // What orders a query's references: −u·v for dot products, and otherwise |u − v|².
  template <class T>
  FASTMINE_INLINE double key(int64_t query, Point<T> point) const {
    const double* u = (*this)[query];
    auto v = [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
      prefetch(point.x + i, 4096 / sizeof(T));
      return point.at(i, n);
    };
    auto product = [&](int64_t i, int64_t n)
                       FASTMINE_INLINE_LAMBDA { return std::pair(load(u + i), v(i, n)); };
    auto difference = [&](int64_t i, int64_t n)
                          FASTMINE_INLINE_LAMBDA { return load(u + i) - v(i, n); };
    const double key = batch.metric == Metric::kDot ? 0 - sum_products(batch.width, product)
                                                    : sum_squares(batch.width, difference);
    require_finite(std::isfinite(key));
    if (has_no_direction(query) != has_no_direction(point)) return 2;
    return with_exact_right_angle(key, batch.metric);
  }

  double distance(double key) const {
    return batch.metric == Metric::kDot ? key : distance_from_squared(key, batch.metric);
  }

  const Batch& batch;
  const int64_t first, count;

 private:
  template <class T>
  void read(Layout layout) {
    const StoredRows<T> rows(batch, batch.rows, layout);
    for (int64_t query = 0; query < count; ++query) {
      const Point<T> point = rows.read(first + query);
      is_zero_[query] = has_no_direction(point);
      each_vector<kDoubles>(batch.width, [&](int64_t i, int64_t n) {
        store(points_ + query * stride_ + i, point.at(i, n));
      });
    }
  }

  const int64_t stride_;
  Buffer<double> points_;
  Buffer<bool> is_zero_;
};

}  // namespace fastmine
