// The caller's rows as points u, by slot. They are read where they lie, and never copied whole.
//
// Normalised rows are centred on the anchors' mean c. With y = u − c,
//   u·v = c·c + c·yᵤ + c·yᵥ + yᵤ·yᵥ,
// and the last three terms are as small as the batch is narrow, so floats keep a collapsed batch
// apart. Rows that are not normalised have c = 0.
#pragma once

#include "api.h"
#include "cpu/core/point.h"
#include "cpu/core/relations.h"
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
        batch_(batch),
        scales_(slot_count),
        wide_centre_(padded_width, 0.0) {
    measure();
  }

  // The length of a row that takes an odd number of cache lines, so that a column of such rows is
  // spread over the whole cache.
  static int64_t odd_lines(int64_t count) {
    constexpr int64_t kLine = 64 / sizeof(T);
    return (ceil_div(count, kLine) | 1) * kLine;
  }

  double scale(int64_t slot) const { return scales_[slot]; }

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
    const Point<T> u = point(slot, scratch[0]), v = point(other, scratch[1]);
    return sum_products(width,
                        [&](int64_t i, int64_t n) { return std::pair(u.at(i, n), v.at(i, n)); });
  }

  // Writes y, `stride` apart, and c·y for consecutive slots. Returns the largest |y|².
  double write_centred(int64_t first, int64_t count, T* out, T* offsets) const {
    const Buffer<T> scratch = row_scratch();
    const double* c = wide_centre_;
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

  Point<T> point(int64_t slot, T* scratch) const { return {row(slot, scratch), scales_[slot]}; }

  // Finds each row's scale, and the anchors' mean and spread. Anchors are taken relative to the
  // first of them, which keeps their variance from cancelling.
  void measure() {
    struct Part {
      double largest[2] = {}, anchor_squares = 0;  // the references' largest |x|², and the anchors'
      bool finite = true;
    };
    const int64_t step = std::max<int64_t>(32, ceil_div(slot_count, 64));
    const int64_t tasks = ceil_div(slot_count, step);
    Buffer<Part> parts(tasks);
    Buffer<double> sums(tasks * padded_width, 0.0), origin(padded_width);
    const int32_t origin_slot = first_anchor;
    scales_[origin_slot] = Point<T>::of(row(origin_slot, row_scratch()), width, normalize).scale;
    write_exact(&origin_slot, 1, origin);

    pool.run_ranges(slot_count, step, [&](int64_t begin, int64_t end, int) {
      const Buffer<T> scratch = row_scratch();
      double* sum = sums + begin / step * padded_width;
      Part part;
      for (int64_t slot = begin; slot < end; ++slot) {
        if (!holds_row(slot)) continue;
        const T* x = row(slot, scratch);
        const double square =
            sum_squares(width, [&](int64_t i, int64_t n) { return load_as<double>(x + i, n); });
        const bool is_anchor = slot >= first_anchor;
        part.finite &= std::isfinite(square);
        part.largest[is_anchor] = std::max(part.largest[is_anchor], square);
        const Point<T> u{x, scales_[slot] = normalize ? unit_scale(square) : 1};
        if (!is_anchor) continue;
        part.anchor_squares += sum_squares(width, [&](int64_t i, int64_t n) {
          const Vec<double> difference = u.at(i, n) - load(origin + i);
          store(sum + i, load(sum + i) + difference);
          return difference;
        });
      }
      parts[begin / step] = part;
    });

    Part all;
    for (const Part* part = parts; part != parts + tasks; ++part) {
      finite &= part->finite, all.anchor_squares += part->anchor_squares;
      for (int side : {0, 1}) all.largest[side] = std::max(all.largest[side], part->largest[side]);
    }
    for (double square : all.largest)
      fits_float &= normalize || square == 0 || (1e-14 < square && square < 1e14);
    const double shift = sum_squares(padded_width, [&](int64_t i, int64_t) {
      Vec<double> mean{};
      for (int64_t task = 0; task < tasks; ++task) mean += load(sums + task * padded_width + i);
      mean /= double(anchor_count);
      if (normalize) store(wide_centre_ + i, load(origin + i) + mean);
      return mean;
    });
    spread = std::sqrt(std::max(0.0, all.anchor_squares / anchor_count - shift));
    centre_square = sum_squares(padded_width, [&](int64_t i, int64_t) {
      store(centre + i, narrow<T>(load(wide_centre_ + i)));
      return load(wide_centre_ + i);
    });
  }

  const Batch& batch_;
  Buffer<double> scales_, wide_centre_;
};

}  // namespace fastmine
