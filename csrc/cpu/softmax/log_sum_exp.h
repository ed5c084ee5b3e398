// Log-sum-exps over similarities t, made a piece at a time. A t of −∞ takes no part.
//
// Each piece is summed relative to its own largest logit, and pieces are merged in doubles.
#pragma once

#include <algorithm>

#include "cpu/core/buffer.h"
#include "cpu/core/exponential.h"

namespace fastmine {

// The logit of t is scale·(t + shift). With the circle loss's weight α = max(0, t + pace), it is
// scale·α·(t + shift). A "level" is a logit over the scale, less what is the same for every t.
template <bool SelfPaced>
struct Logits {
  double scale, shift, pace;

  double rate() const { return scale * std::numbers::log2e; }
  double base() const { return SelfPaced ? 0 : shift; }

  // The same in T, for an inner loop.
  template <class T>
  struct Vectors {
    Vec<T> rate, shift, pace;

    FASTMINE_INLINE Vec<T> weight(Vec<T> t) const {
      return SelfPaced ? vmax(t + pace, Vec<T>{}) : splat(T(1));
    }
    FASTMINE_INLINE Vec<T> level(Vec<T> t) const {
      if constexpr (SelfPaced) return t > -kInfinity<T> ? weight(t) * (t + shift) : t;
      return t;
    }
    FASTMINE_INLINE Vec<T> power(Vec<T> level, Vec<T> top) const { return (level - top) * rate; }
  };

  template <class T>
  Vectors<T> in() const {
    return {splat(T(rate())), splat(T(shift)), splat(T(pace))};
  }
};

// With e = 2^x, where x is a logit's distance from the top in powers of two:
enum Moment {
  kTop,       // the largest level
  kSum,       // Σ e
  kPowers,    // Σ e·x
  kWeighted,  // Σ e·α, only if self-paced
  kPlain,     // Σ t
  kNearest,   // the largest t
  kOrigin,    // the first slot of the piece that holds it
  kMoments
};

template <class T>
constexpr T kNoTop = std::numeric_limits<T>::lowest();

// The moments of `count` vectors, `step` apart: for each lane, or with `Across` for all together.
// Moment m goes to out[m·out_step].
template <bool Across, bool SelfPaced, class T>
FASTMINE_INLINE void summarize(const Logits<SelfPaced>& logits, const T* t, int64_t step,
                               int64_t count, T* out, int64_t out_step, int64_t origin = 0) {
  using V = Vec<T>;
  const auto vectors = logits.template in<T>();
  V top = splat(kNoTop<T>), nearest = top, sum{}, powers{}, weighted{}, plain{};
  for (int64_t i = 0; i < count; ++i) {
    const V value = load(t + i * step);
    top = vmax(top, vectors.level(value));
    if (SelfPaced) nearest = vmax(nearest, value);
    plain += (V)((Mask<T>)value & (value > -kInfinity<T>));
  }
  if (Across) top = splat(lane_max(top));
  nearest = !SelfPaced ? top : Across ? splat(lane_max(nearest)) : nearest;
  for (int64_t i = 0; i < count; ++i) {
    const V value = load(t + i * step);
    const V x = vmax(vectors.power(vectors.level(value), top), splat(kLeastPower<T>));
    const V e = exp2_nonpositive(x);
    sum += e, powers = fma(e, x, powers);
    if (SelfPaced) weighted = fma(e, vectors.weight(value), weighted);
  }
  const V moments[kMoments] = {top, sum, powers, weighted, plain, nearest, splat(T(origin))};
  FASTMINE_UNROLL for (int m = 0; m < kMoments; ++m) {
    const bool is_sum = kSum <= m && m <= kPlain;
    if constexpr (Across) out[m * out_step] = is_sum ? lane_sum(moments[m]) : moments[m][0];
    if constexpr (!Across) store(out + m * out_step, moments[m]);
  }
}

// One whole log-sum-exp. The means are weighted by its softmax.
struct LogSumExp {
  double value, top, sum;
  double mean_level;   // with the base, so that it is the value's slope by the scale
  double mean_weight;  // of α
  double plain, nearest;
  int64_t origin;
};

// The running moments of many log-sum-exps.
template <bool SelfPaced>
class Summaries {
 public:
  Summaries(const Logits<SelfPaced>& logits, int64_t count)
      : logits_(logits), step_(round_up(count, kLanes<float>)), moments_(kMoments * step_, 0.0) {
    for (Moment m : {kTop, kNearest}) std::fill_n(moments_ + m * step_, step_, kNoTop<double>);
  }

  // Takes in what `summarize` wrote for `count` of them. `first` starts a vector.
  template <class T>
  void merge(int64_t first, int64_t count, const T* pieces, int64_t piece_step) {
    using V = Vec<double>;
    each_vector<kLanes<double>>(count, [&](int64_t i, int64_t n) {
      double* own = moments_ + first + i;
      V sides[2][kMoments], merged[kMoments] = {};
      for (int m = 0; m < kMoments; ++m) {
        sides[0][m] = load(own + m * step_);
        sides[1][m] = load_as<double>(pieces + m * piece_step + i, n);
      }
      merged[kTop] = vmax(sides[0][kTop], sides[1][kTop]);
      for (Moment m : {kNearest, kOrigin})
        merged[m] = sides[1][kNearest] > sides[0][kNearest] ? sides[1][m] : sides[0][m];
      for (const V* side : sides) {
        const V x = vmax((side[kTop] - merged[kTop]) * logits_.rate(), splat(kLeastPower<double>));
        const V e = exp2_nonpositive(x);
        merged[kSum] += e * side[kSum], merged[kWeighted] += e * side[kWeighted];
        merged[kPowers] += e * (side[kPowers] + x * side[kSum]), merged[kPlain] += side[kPlain];
      }
      for (int m = 0; m < kMoments; ++m) store(own + m * step_, merged[m]);
    });
  }

  void merge(int64_t first, int64_t count, const Summaries& other) {
    merge(first, count, other.moments_ + first, other.step_);
  }

  LogSumExp operator[](int64_t i) const {
    auto moment = [&](Moment m) { return moments_[m * step_ + i]; };
    const double sum = moment(kSum), level = moment(kTop) + logits_.base();
    if (sum == 0) return {-kInfinity<double>, 0, 1, 0, 0, 0, -kInfinity<double>, 0};
    return {.value = logits_.scale * level + std::log(sum),
            .top = moment(kTop),
            .sum = sum,
            .mean_level = level + moment(kPowers) / (sum * logits_.rate()),
            .mean_weight = SelfPaced ? moment(kWeighted) / sum : 1,
            .plain = moment(kPlain),
            .nearest = moment(kNearest),
            .origin = int64_t(moment(kOrigin))};
  }

 private:
  const Logits<SelfPaced> logits_;
  const int64_t step_;
  Buffer<double> moments_;
};

}  // namespace fastmine
