// Adds up the caller's gradients, back through the normalisation, with a bound on each row's error.
#pragma once

#include "rounding.h"

namespace fastmine {

template <class T>
class Gradients {
 public:
  Gradients(const UnitRows<T>& rows, const LossSums& result)
      : of_anchors(result.grad),
        of_refs(result.ref_grad),
        rows_(rows),
        result_(result),
        first_slot_(of_refs ? 0 : rows.first_anchor),
        sizes_(of_anchors ? rows.slot_count - first_slot_ : 0, Size{}) {
    if (of_refs) prefer_large_pages(result.ref_grad, rows.ref_count * rows.width * sizeof(T));
  }

  // A slot's negatives give unit·Σ w·v, where `sums` is Σ w·y and `weight` is Σ w. With
  // normalisation the slot's own direction is lost, so c may be replaced by c − u, which is small.
  // Overwrites `sums`, and adds to what the caller's row has only if `add`. `error` bounds
  // that of the sum.
  void add_negatives(int64_t slot, T* sums, T weight, double unit, const T* y, bool add,
                     double error) {
    const T* c = rows_.centre;
    const T along =
        !rows_.normalize ? 0 : sum_products<T>(rows_.padded_width, [&](int64_t i, int64_t) {
          const Vec<T> own = load(y + i), sum = fma(own, splat(-weight), load(sums + i));
          store(sums + i, sum);
          return std::pair(sum, own + load(c + i));
        });
    const double factor = unit * rows_.scale(slot);
    if (sizeof(T) == 4 && factor > std::numeric_limits<T>::max()) throw NeedsDouble{};
    T* out = row_of(slot);
    each_vector<kLanes<T>>(rows_.width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
      const Vec<T> part =
          through_normalization(load(sums + i), load(y + i) + load(c + i), along, T(factor));
      store_first(out + i, add ? load_first(out + i, n) + part : part, n);
    });
    sizes_[slot - first_slot_].error += error * factor;
  }

  // For a slot that may get no positives' part.
  void measure(int64_t slot) {
    const T* out = row_of(slot);
    sizes_[slot - first_slot_].square =
        sum_squares(rows_.width, [&](int64_t i, int64_t n) { return load_as<double>(out + i, n); });
  }

  // The last part of a slot's gradient: `sums` is Σ w·v over its positives.
  void add_positives(int64_t slot, const double* sums, const double* u, double error) {
    const double along =
        !rows_.normalize ? 0 : sum_products(rows_.padded_width, [&](int64_t i, int64_t) {
          return std::pair(load(u + i), load(sums + i));
        });
    const double scale = rows_.scale(slot);
    T* out = row_of(slot);
    const double square =
        sum_squares(rows_.width, [&](int64_t i, int64_t n) FASTMINE_INLINE_LAMBDA {
          const Vec<double> whole =
              load_as<double>(out + i, n) +
              through_normalization(load(sums + i), load(u + i), along, scale);
          store_first(out + i, narrow<T>(whole), n);
          return whole;
        });
    sizes_[slot - first_slot_].square = square;
    sizes_[slot - first_slot_].error += error * scale;
    if (slot >= rows_.first_anchor)
      static_cast<T*>(result_.grad_norms)[rows_.row_of[slot]] = std::sqrt(square);
  }

  // Whether the gradient of the slots in a range fits a float, and its bound is within kWorstError
  // of its norm. `anywhere` is a further error of ∂L/∂u, which may fall on any of them.
  bool holds_in_floats(int64_t begin, int64_t end, double anywhere) const {
    double errors = 0, squares = 0, largest_scale = 0;
    for (int64_t slot = begin; slot < end; ++slot) {
      const Size size = sizes_[slot - first_slot_];
      errors += size.error * size.error, squares += size.square;
      largest_scale = std::max(largest_scale, rows_.scale(slot));
    }
    const double bound = std::sqrt(errors) + anywhere * largest_scale;
    return squares < 1e76 && bound <= kWorstError * std::sqrt(squares) + 1e-42;
  }

  const bool of_anchors, of_refs;

 private:
  struct Size {
    double error = 0, square = 0;  // of a row of the gradient
  };

  T* row_of(int64_t slot) const {
    return static_cast<T*>(slot >= rows_.first_anchor ? result_.grad : result_.ref_grad) +
           rows_.row_of[slot] * rows_.width;
  }

  const UnitRows<T>& rows_;
  const LossSums& result_;
  const int64_t first_slot_;
  Buffer<Size> sizes_;
};

}  // namespace fastmine
