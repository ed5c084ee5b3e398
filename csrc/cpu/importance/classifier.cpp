// ‖softmax(z) − one-hot(y)‖ = √(R² + Q) / (R + e_y), where e = exp(z − max z), and R and Q are the
// sums of e and e² over the classes other than y.
//
// Short rows are turned on their side, one to a lane, so that nothing is summed across lanes.
// A long row is read twice, the second time from cache, and no probability is stored. 1 − p is
// never formed, so a confident row's small score is accurate relative to itself.
#include "cpu/core/buffer.h"
#include "cpu/core/exponential.h"
#include "cpu/core/tile.h"
#include "cpu/core/widen.h"
#include "kernels.h"

namespace fastmine {
namespace {

constexpr int64_t kIgnoredTarget = -100;
constexpr int64_t kRun = 2048;  // classes summed in T before the sums move to double
constexpr int64_t kShortRow = 192;

template <class T>
FASTMINE_INLINE Vec<T> load_logits(const T* from, int64_t count) {
  if (count == kLanes<T>) return load(from);
  return iota<T>() < T(count) ? load_first(from, count) : splat(-kInfinity<T>);
}

template <class T>
T long_row(const T* logits, int64_t target, int64_t classes) {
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
      const uint64_t lane = uint64_t(target) - first - start;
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

template <class T>
Vec<T> short_rows(const T* logits, const int64_t* targets, int64_t rows, int64_t classes) {
  Vec<T> columns[kShortRow], top = splat(-kInfinity<T>), wanted{};
  each_vector<kLanes<T>>(classes, [&](int64_t start, int64_t count) {
    transpose_block(logits + start, classes, rows, count, [&](int k, Vec<T> column) {
      columns[start + k] = column;
      top = vmax(top, column);
    });
  });
  for (int64_t row = 0; row < rows; ++row) wanted[row] = targets[row];
  Vec<T> rest{}, squares{}, own{}, number{};
  for (int64_t k = 0; k < classes; ++k, number += 1) {
    const Vec<T> e = exp_nonpositive(columns[k] - top), other = wanted == number ? Vec<T>{} : e;
    own += e - other;
    rest += other;
    squares = fma(other, other, squares);
  }
  // Dividing by the sum first keeps the square of a tiny one from vanishing.
  const Vec<T> spread = rest > 0 ? squares / rest / rest : Vec<T>{};
  return vsqrt(1 + spread) * rest / (rest + own);
}

template <class T>
void all_rows(const ThreadPool& whole_pool, Storage storage, const void* data,
              const int64_t* targets, int64_t rows, int64_t classes, void* results) {
  const int64_t together = classes <= kShortRow ? kLanes<T> : 1, cost = classes + 8;
  const ThreadPool pool = whole_pool.sized_for(12.0 * rows * cost);
  const int64_t scratch_stride = is_half(storage) * round_up(together * classes, 64);
  const Buffer<T> scratch(pool.size * scratch_stride);
  const int64_t step = round_up(ceil_div(8192, cost), together);
  pool.run_ranges(rows, step, [&](int64_t begin, int64_t end, int worker) {
    T* scores = static_cast<T*>(results);
    for (int64_t row = begin; row < end; row += together) {
      const int64_t count = std::min(together, end - row);
      const T* logits = elements(data, storage, row * classes, count * classes,
                                 scratch + worker * scratch_stride);
      if (together == 1) {
        scores[row] = long_row(logits, targets[row], classes);
      } else {
        store_first(scores + row, short_rows(logits, targets + row, count, classes), count);
      }
    }
    for (int64_t row = begin; row < end; ++row) {
      if (uint64_t(targets[row]) < uint64_t(classes)) continue;
      const bool ignored = targets[row] == kIgnoredTarget;
      scores[row] = ignored ? 0 : std::numeric_limits<T>::quiet_NaN();
    }
  });
}

}  // namespace

void classifier_scores(const ThreadPool& pool, Storage storage, const void* logits,
                       const int64_t* targets, int64_t rows, int64_t classes, void* scores) {
  const auto kernel = storage == Storage::kFloat64 ? all_rows<double> : all_rows<float>;
  kernel(pool, storage, logits, targets, rows, classes, scores);
}

}  // namespace fastmine
