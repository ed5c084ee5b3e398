// out = rows·weightᵀ + bias, for the passes through a linear layer that the norms ride on.
//
// Once no weight gradient is formed, these two products are nearly all of the time. Each panel of
// the weight is packed once for a whole block of rows, and stays in the second-level cache.
#include "cpu/buffer.h"
#include "kernels.h"
#include "tiles.h"

namespace fastmine {
namespace {

constexpr int64_t kBlockRows = 64 * kLeftRows, kBlockDepth = 1024;

template <class T>
Matrix<T> matrix_of(const Factor& factor, int64_t height) {
  return {static_cast<const T*>(factor.data), factor.positions, factor.features, height,
          factor.width};
}

// Features start … start + kBlockDepth.
template <class T>
Matrix<T> slab(const Matrix<T>& m, int64_t start) {
  return {m.data, m.rows, m.columns + start, m.height, std::min(kBlockDepth, m.depth - start)};
}

// The block of `out` whose corner is (begin, first).
template <class T, int Vectors>
void block(const Matrix<T>& left, const Matrix<T>& right, int64_t begin, int64_t first,
           const T* bias, T* out, T* panel) {
  const int64_t outputs = right.height, end = std::min(left.height, begin + kBlockRows);
  for (int64_t start = 0; start < left.depth; start += kBlockDepth) {
    pack<T, Vectors>(slab(right, start), first, panel);
    for (int64_t row = begin; row < end; row += kLeftRows) {
      const auto tile = multiply<T, Vectors>(slab(left, start), row, panel);
      FASTMINE_UNROLL for (int i = 0; i < kLeftRows; ++i) {
        if (row + i >= end) continue;
        T* to = out + (row + i) * outputs;
        const T* before = start > 0 ? to : bias;
        FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
          const int64_t at = first + v * kLanes<T>;
          const auto sum = before ? tile[i][v] + load_first(before + at, outputs - at) : tile[i][v];
          store_first(to + at, sum, outputs - at);
        }
      }
    }
  }
}

}  // namespace

template <class T>
void linear(const Team& whole_team, const Factor& rows, int64_t count, const Factor& weight,
            int64_t outputs, const T* bias, T* out) {
  const Matrix<T> left = matrix_of<T>(rows, count), right = matrix_of<T>(weight, outputs);
  const int64_t panels = ceil_div(outputs, kPanel<T>), blocks = ceil_div(count, kBlockRows);
  const Team team = whole_team.sized_for(double(count + 16) * panels * kPanel<T> * rows.width);
  Buffer<T> scratch(team.size * kBlockDepth * kPanel<T>);
  // A task takes neighbouring panels, so that threads seldom write to the same line of the cache.
  const int64_t step = std::clamp<int64_t>(blocks * panels / (4 * team.size), 1, panels);
  team.run_ranges(blocks * panels, step, [&](int64_t task, int64_t end, int worker) {
    for (; task < end; ++task) {
      const int64_t first = task % panels * kPanel<T>, begin = task / panels * kBlockRows;
      const auto run = outputs - first > kLanes<T> ? block<T, 2> : block<T, 1>;
      run(left, right, begin, first, bias, out, scratch + worker * kBlockDepth * kPanel<T>);
    }
  });
}

template void linear(const Team&, const Factor&, int64_t, const Factor&, int64_t, const float*,
                     float*);
template void linear(const Team&, const Factor&, int64_t, const Factor&, int64_t, const double*,
                     double*);

}  // namespace fastmine
