// ‖softmax(z) − one-hot(y)‖ = √(R² + Q) / (R + e_y), where e = exp(z − max z), and R and Q are the
// sums of e and e² over the classes other than y.
//
// A row is read twice, the second time from cache, and no probability is stored. 1 − p is never
// formed, so a confident row's small score is accurate relative to itself.
#include "cpu/exponential.h"
#include "kernels.h"

namespace fastmine {
namespace {

constexpr int64_t kIgnoredTarget = -100;
constexpr int64_t kRun = 2048;  // classes summed in T before the sums move to double

template <class T>
FASTMINE_INLINE Vec<T> load_logits(const T* from, int64_t count) {
  if (count == kLanes<T>) return load(from);
  return iota<T>() < T(count) ? load_first(from, count) : splat(-kInfinity<T>);
}

template <class T>
T score(const T* logits, int64_t target, int64_t classes) {
  if (target == kIgnoredTarget) return 0;
  if (target < 0 || target >= classes) return std::numeric_limits<T>::quiet_NaN();
  Vec<T> highest = splat(-kInfinity<T>);
  each_vector<kLanes<T>>(classes, [&](int64_t start, int64_t count) {
    highest = vmax(highest, load_logits(logits + start, count));
  });
  const T top = lane_max(highest);

  double rest = 0, rest_squares = 0;
  Vec<T> own{};
  for (int64_t first = 0; first < classes; first += kRun) {
    Vec<T> sum{}, squares{};
    each_vector<kLanes<T>>(std::min(kRun, classes - first), [&](int64_t start, int64_t count) {
      Vec<T> e = exp_nonpositive(load_logits(logits + first + start, count) - top);
      const uint64_t lane = target - first - start;
      if (lane < kLanes<T>) {
        own = iota<T>() == T(lane) ? e : Vec<T>{};
        e -= own;
      }
      sum += e;
      squares = fma(e, e, squares);
    });
    rest += lane_sum(sum);
    rest_squares += lane_sum(squares);
  }
  return std::sqrt(rest * rest + rest_squares) / (rest + lane_sum(own));
}

}  // namespace

template <class T>
void classifier_scores(const Team& team, const T* logits, const int64_t* targets, int64_t rows,
                       int64_t classes, T* scores) {
  const int64_t padded = round_up(classes, 64);
  team.sized_for(12.0 * rows * padded)
      .run_ranges(rows, ceil_div(16384, padded), [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          scores[row] = score(logits + row * classes, targets[row], classes);
        }
      });
}

template void classifier_scores(const Team&, const float*, const int64_t*, int64_t, int64_t,
                                float*);
template void classifier_scores(const Team&, const double*, const int64_t*, int64_t, int64_t,
                                double*);

}  // namespace fastmine
