// out = rows·weightᵀ + bias, for the passes through a linear layer that the norms ride on.
//
// Once no weight gradient is formed, these two products are nearly all of the time. Each panel of
// the weight is packed once for a whole block of rows, and stays in the second-level cache.
#include "cpu/buffer.h"
#include "kernels.h"
#include "tiles.h"

namespace fastmine {
namespace {

constexpr int64_t kBlockRows = 64 * kTileRows, kBlockDepth = 1024;
constexpr int64_t kWidth = kPanel<float>;

Matrix<float> matrix_of(const Factor& factor, int64_t height) {
  return {static_cast<const float*>(factor.data), factor.positions, factor.features, height,
          factor.width};
}

// Features start … start + kBlockDepth.
Matrix<float> slab(const Matrix<float>& m, int64_t start) {
  return {m.data, m.rows, m.columns + start, m.height, std::min(kBlockDepth, m.depth - start)};
}

}  // namespace

void linear(const Team& whole_team, const Factor& rows, int64_t count, const Factor& weight,
            int64_t outputs, const float* bias, float* out) {
  const Matrix<float> left = matrix_of(rows, count), right = matrix_of(weight, outputs);
  const Team team = whole_team.sized_for(double(count) * outputs * rows.width);
  const int64_t panels = ceil_div(outputs, kWidth);
  Buffer<float> scratch(team.size * kBlockDepth * kWidth);
  team.run(ceil_div(count, kBlockRows) * panels, [&](int64_t task, int worker) {
    const int64_t first = task % panels * kWidth, begin = task / panels * kBlockRows;
    float* panel = scratch + worker * kBlockDepth * kWidth;
    for (int64_t start = 0; start < left.depth; start += kBlockDepth) {
      pack<float, 2>(slab(right, start), first, panel);
      for (int64_t row = begin; row < std::min(count, begin + kBlockRows); row += kTileRows) {
        const auto tile = multiply<float, 2>(slab(left, start), row, panel);
        for (int64_t i = 0; i < std::min<int64_t>(kTileRows, count - row); ++i) {
          float* to = out + (row + i) * outputs;
          const float* before = start > 0 ? to : bias;
          for (int64_t v = 0, at = first; v < 2 && at < outputs; ++v, at += kLanes<float>) {
            const auto sum =
                before ? tile[i][v] + load_first(before + at, outputs - at) : tile[i][v];
            store_first(to + at, sum, outputs - at);
          }
        }
      }
    }
  });
}

}  // namespace fastmine
