// The caller's rows as points u, by slot. They are read where they lie, and never copied whole.
//
// Normalised rows are centred on the anchors' mean c. With y = u − c,
//   u·v = c·c + c·yᵤ + c·yᵥ + yᵤ·yᵥ,
// and the last three terms are as small as the batch is narrow, so floats keep a collapsed batch
// apart. Rows that are not normalised have c = 0.
#pragma once

#include "api.h"
#include "cpu/core/survey.h"
#include "cpu/core/widen.h"

namespace fastmine {

template <class T>
class UnitRows : public Relations {
 public:
  UnitRows(const Batch& batch, const ThreadPool& whole_pool)
      : Relations(batch),
        width(batch.width),
        padded_width(round_up(width, kLanes<T>)),
        stride(odd_lines(width)),
        normalize(batch.normalize),
        pool(whole_pool.sized_for(double(anchor_count + 32) * ref_count * (width + 32) / 8)),
        centre(padded_width, T(0)),
        wide_centre(padded_width, 0.0),
        batch_(batch),
        scales_(slot_count) {
    measure();
  }

  // The length of a row that takes an odd number of cache lines, so that a column of such rows is
  // spread over the whole cache.
  static int64_t odd_lines(int64_t count) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return (ceil_div(count, kLine) | 1) * kLine;
  }

  double scale(int64_t slot) const { return scales_[slot]; }

  // A row of half precision is widened in `scratch`.
  Point<T> point(int64_t slot, T* scratch) const { return {row(slot, scratch), scales_[slot]}; }

  // Writes u for each of some slots, in doubles, `padded_width` apart.
  void write_exact(const int32_t* slots, int64_t count, double* out) const {
    const Buffer<T> scratch = row_scratch();
    for (int64_t r = 0; r < count; ++r, out += padded_width) {
      const Point<T> u = point(slots[r], scratch);
      store(out + padded_width - kDoubles, Vec<double>{});
      each_vector<kDoubles>(width, [&](int64_t i, int64_t n) { store(out + i, u.at(i, n)); });
    }
  }

  // u·v in doubles. Equal rows give equal results.
  double similarity(int64_t slot, int64_t other) const {
    const Buffer<T> scratch[] = {row_scratch(), row_scratch()};
    return dot_product(point(slot, scratch[0]), point(other, scratch[1]), width);
  }

  // Writes y, `stride` apart, and c·y for consecutive slots. Returns the largest |y|².
  double write_centred(int64_t first, int64_t count, T* out, T* offsets) const {
    const Buffer<T> scratch = row_scratch();
    const double* c = wide_centre;
    double largest = 0;
    for (int64_t r = 0; r < count; ++r, out += stride) {
      const Point<T> u = point(first + r, scratch);
      store(out + padded_width - kLanes<T>, Vec<T>{});
      const double square = sum_squares(width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
        const Vec<double> y = u.at(i, n) - load(c + i);
        store(out + i, narrow<T>(y));
        return y;
      });
      offsets[r] = normalize ? ((u.scale != 0) - centre_square - square) / 2 : 0;
      largest = std::max(largest, square);
    }
    return largest;
  }

  const int64_t width, padded_width, stride;
  const bool normalize;
  const ThreadPool pool;
  Buffer<T> centre;
  Buffer<double> wide_centre;
  double centre_square = 0, spread = 0;
  bool finite = true;
  bool fits_float = true;  // whether products of rows, and their squares, are well within its range

 private:
  Buffer<T> row_scratch() const {
    return is_half(batch_.storage) ? Buffer<T>(padded_width) : Buffer<T>();
  }

  const T* row(int64_t slot, T* scratch) const {
    const void* side = slot >= first_anchor ? batch_.rows : batch_.refs;
    return elements(side, batch_.storage, row_of[slot] * width, width, scratch);
  }

  // Finds each row's scale, and the anchors' mean and spread. Anchors are taken relative to the
  // first of them, which keeps their variance from cancelling.
  void measure() {
    const Buffer<double> origin(padded_width);
    const int32_t origin_slot = first_anchor;
    scales_[origin_slot] = Point<T>::of(row(origin_slot, row_scratch()), width, normalize).scale;
    write_exact(&origin_slot, 1, origin);

    const Survey all = survey_rows<double>(*this, width, 32, pool, [&](int64_t slot, auto add) {
      const Buffer<T> scratch = row_scratch();
      const T* x = row(slot, scratch);
      const double square = squared_length(x, width);
      const Point<T> u{x, scales_[slot] = normalize ? unit_scale(square) : 1};
      if (slot >= first_anchor)
        add([&](int64_t i, int64_t n) { return u.at(i, n) - load(origin + i); });
      return RowSize{square};
    });
    finite = all.finite, spread = all.spread();
    for (double square : all.largest)
      fits_float &= normalize || square == 0 || (1e-14 < square && square < 1e14);
    for (int64_t i = 0; normalize && i < width; i += kDoubles)
      store(wide_centre + i, load(origin + i) + load(all.mean + i));
    centre_square = sum_squares(padded_width, [&](int64_t i, int64_t) {
      store(centre + i, narrow<T>(load(wide_centre + i)));
      return load(wide_centre + i);
    });
  }

  const Batch& batch_;
  Buffer<double> scales_;
};

}  // namespace fastmine
