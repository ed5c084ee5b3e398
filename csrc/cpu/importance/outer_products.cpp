// ‖GᵀA‖² for each sample, where A (T×D) holds a layer's inputs and G (T×p) its output's gradient:
//
//   direct form   Σ_dq (Σ_t A_td·G_tq)²            T·D·p multiply-adds
//   Gram form     Σ_st (A·Aᵀ)_st · (G·Gᵀ)_st       T²·(D + p)/2, by symmetry
//
// A bias is one more feature of A, all ones.
//
// Either way a tile of a product is built in registers, reduced there and never stored.
//
// The Gram form's terms can cancel. Where they have, the sample is redone in the direct form. Sums
// across tiles are in double and in a fixed order, so the number of threads changes nothing.
#include <array>

#include "cpu/core/buffer.h"
#include "kernels.h"
#include "tiles.h"

namespace fastmine {
namespace {

constexpr int kFewPositions = 12;  // up to here, plain dot products beat tiles

// Positions by features, for one sample and group.
template <class T>
Matrix<T> matrix_of(const OuterProducts& problem, const Factor& factor, int64_t item) {
  const int64_t start =
      item / problem.groups * factor.sample_stride + item % problem.groups * factor.group_stride;
  return {static_cast<const T*>(factor.data) + start, factor.positions, factor.features,
          problem.length, factor.width};
}

struct Sums {
  double total = 0, diagonal = 0;
};

// The share of ‖a·gᵀ‖² that comes from one panel of g's rows.
template <class T, int Vectors>
Sums direct_panel(const Matrix<T>& a, const Matrix<T>& g, bool biased, int64_t first, T* panel) {
  pack<T, Vectors>(g, first, panel);
  Sums sums;
  for (int v = 0; v < Vectors * biased; ++v) {
    Vec<T> sum{};
    for (int64_t k = 0; k < g.depth; ++k) sum += load(panel + (k * Vectors + v) * kLanes<T>);
    sums.total += lane_sum(sum * sum);
  }
  for (int64_t row = 0; row < a.height; row += kLeftRows) {
    const auto tile = multiply<T, Vectors>(a, row, panel);
    Vec<T> squares{};
    FASTMINE_UNROLL for (int i = 0; i < kLeftRows; ++i) {
      if (row + i >= a.height) continue;
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
        squares = fma(tile[i][v], tile[i][v], squares);
      }
    }
    sums.total += lane_sum(squares);
  }
  return sums;
}

// The Gram terms of one panel of positions with itself, and twice those with later positions.
template <class T, int Vectors>
Sums gram_panel(const Matrix<T>& a, const Matrix<T>& g, bool biased, int64_t first, T* a_panel) {
  constexpr int64_t width = Vectors * kLanes<T>;
  T* g_panel = a_panel + a.depth * width;
  pack<T, Vectors>(a, first, a_panel);
  pack<T, Vectors>(g, first, g_panel);
  Sums sums;
  for (int64_t row = first; row < a.height; row += kLeftRows) {
    const auto of_a = multiply<T, Vectors>(a, row, a_panel);
    const auto of_g = multiply<T, Vectors>(g, row, g_panel);
    Vec<T> total{}, diagonal{};
    FASTMINE_UNROLL for (int i = 0; i < kLeftRows; ++i) {
      if (row + i >= a.height) continue;
      const int64_t place = row + i - first;
      FASTMINE_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vec<T> terms = (of_a[i][v] + T(biased)) * of_g[i][v];
        total += place < width ? terms : terms + terms;
        diagonal += iota<T>() == T(place - v * kLanes<T>) ? terms : Vec<T>{};
      }
    }
    sums.total += lane_sum(total);
    sums.diagonal += lane_sum(diagonal);
  }
  return sums;
}

template <class T>
FASTMINE_INLINE double dot(const T* x, const T* y, int64_t n) {
  constexpr int lanes = kLanes<T>;
  Vec<T> parts[4] = {};
  int64_t k = 0;
  for (; k + 4 * lanes <= n; k += 4 * lanes) {
    FASTMINE_UNROLL for (int v = 0; v < 4; ++v) {
      parts[v] = fma(load(x + k + v * lanes), load(y + k + v * lanes), parts[v]);
    }
  }
  for (; k < n; k += lanes) {
    parts[0] = fma(load_first(x + k, n - k), load_first(y + k, n - k), parts[0]);
  }
  return lane_sum(parts[0] + parts[1] + (parts[2] + parts[3]));
}

// Where each row lies in one piece: in place, or copied to `scratch`.
template <class T>
std::array<const T*, kFewPositions> whole_rows(const Matrix<T>& m, T* scratch) {
  const bool in_place = consecutive(m.columns, m.depth);
  std::array<const T*, kFewPositions> rows;
  for (int64_t i = 0; i < m.height; ++i, scratch += m.depth) {
    rows[i] = in_place ? m.data + m.rows[i] + m.columns[0] : scratch;
    if (in_place) continue;
    for (int64_t k = 0; k < m.depth; ++k) scratch[k] = m.data[m.rows[i] + m.columns[k]];
  }
  return rows;
}

template <class T>
Sums gram_of_few(const Matrix<T>& a, const Matrix<T>& g, bool biased, T* scratch) {
  const auto a_rows = whole_rows(a, scratch), g_rows = whole_rows(g, scratch + a.height * a.depth);
  Sums sums;
  for (int64_t s = 0; s < a.height; ++s) {
    for (int64_t t = 0; t <= s; ++t) {
      const double of_a = dot(a_rows[s], a_rows[t], a.depth) + biased;
      const double term = of_a * dot(g_rows[s], g_rows[t], g.depth);
      sums.total += s == t ? term : 2 * term;
      if (s == t) sums.diagonal += term;
    }
  }
  return sums;
}

// Sets sums[item] to the sum of body(a, g, panel number, scratch) over `panels`, for each listed
// item. One call does about `work` multiply-adds.
template <class T, class Body>
void sum_panels(const ThreadPool& whole_pool, const OuterProducts& problem, const int64_t* items,
                int64_t count, int64_t panels, int64_t scratch_size, int64_t work, Sums* sums,
                Body body) {
  if (count == 0) return;
  const ThreadPool pool = whole_pool.sized_for(double(work) * count * panels);
  const int64_t scratch_stride = round_up(scratch_size, 64);
  Buffer<T> scratch(pool.size * scratch_stride);
  Buffer<Sums> parts(count * panels);
  pool.run_ranges(count * panels, ceil_div(200000, work), [&](int64_t task, int64_t end, int id) {
    for (; task < end; ++task) {
      const int64_t item = items[task / panels];
      parts[task] = body(matrix_of<T>(problem, problem.inputs, item),
                         matrix_of<T>(problem, problem.grads, item), task % panels,
                         scratch + id * scratch_stride);
    }
  });
  for (int64_t i = 0; i < count; ++i) {
    Sums& sum = sums[items[i]] = {};
    for (int64_t task = i * panels; task < (i + 1) * panels; ++task) {
      sum.total += parts[task].total;
      sum.diagonal += parts[task].diagonal;
    }
  }
}

template <class T>
void gram_form(const ThreadPool& pool, const OuterProducts& problem, const int64_t* items,
               int64_t count, Sums* sums) {
  const int64_t length = problem.length, widths = problem.inputs.width + problem.grads.width;
  if (length <= kFewPositions) {
    return sum_panels<T>(pool, problem, items, count, 1, length * widths, length * length * widths,
                         sums, [&](Matrix<T> a, Matrix<T> g, int64_t, T* scratch) {
                           return gram_of_few(a, g, problem.biased, scratch);
                         });
  }
  sum_panels<T>(pool, problem, items, count, ceil_div(length, kPanel<T>), kPanel<T> * widths,
                kPanel<T> * length * widths / 2, sums,
                [&](Matrix<T> a, Matrix<T> g, int64_t panel, T* scratch) {
                  const int64_t first = panel * kPanel<T>;
                  return a.height - first > kLanes<T>
                             ? gram_panel<T, 2>(a, g, problem.biased, first, scratch)
                             : gram_panel<T, 1>(a, g, problem.biased, first, scratch);
                });
}

template <class T>
void direct_form(const ThreadPool& pool, const OuterProducts& problem, const int64_t* items,
                 int64_t count, Sums* sums) {
  const int64_t panel_size = kPanel<T> * problem.length;
  sum_panels<T>(pool, problem, items, count, ceil_div(problem.grads.width, kPanel<T>), panel_size,
                panel_size * problem.inputs.width, sums,
                [&](Matrix<T> inputs, Matrix<T> grads, int64_t panel, T* scratch) {
                  const Matrix<T> a = inputs.transposed(), g = grads.transposed();
                  const int64_t first = panel * kPanel<T>;
                  return g.height - first > kLanes<T>
                             ? direct_panel<T, 2>(a, g, problem.biased, first, scratch)
                             : direct_panel<T, 1>(a, g, problem.biased, first, scratch);
                });
}

// With one position, and features that lie side by side, each sample is two sums of squares.
template <class T>
void add_single_positions(const ThreadPool& pool, const OuterProducts& problem, T* squares) {
  const Factor &a = problem.inputs, &g = problem.grads;
  const auto length = [](const Factor& factor, int64_t sample) {
    const T* row = static_cast<const T*>(factor.data) + sample * factor.sample_stride;
    return dot(row, row, factor.width);
  };
  const int64_t widths = a.width + g.width + 64;
  pool.sized_for(4.0 * widths * problem.samples)
      .run_ranges(problem.samples, ceil_div(32768, widths), [&](int64_t row, int64_t end, int) {
        for (; row < end; ++row) squares[row] += (length(a, row) + problem.biased) * length(g, row);
      });
}

bool is_one_run(const Factor& factor) {
  return factor.positions[0] + factor.features[0] == 0 &&
         consecutive(factor.features, factor.width);
}

}  // namespace

template <class T>
void add_outer_product_norms(const ThreadPool& pool, const OuterProducts& problem, T* squares) {
  const bool single = problem.length == 1 && problem.groups == 1;
  if (single && is_one_run(problem.inputs) && is_one_run(problem.grads)) {
    return add_single_positions(pool, problem, squares);
  }
  int64_t count = problem.samples * problem.groups;
  Buffer<int64_t> items(count);
  Buffer<Sums> sums(count);
  for (int64_t item = 0; item < count; ++item) items[item] = item;
  if (problem.gram) {
    gram_form<T>(pool, problem, items, count, sums);
    const auto sound = [&](int64_t item) {
      return !(sums[item].total < problem.cancelled * sums[item].diagonal);
    };
    count = std::remove_if(items.data(), items + count, sound) - items.data();
  }
  direct_form<T>(pool, problem, items, count, sums);
  for (int64_t sample = 0, item = 0; sample < problem.samples; ++sample) {
    double total = 0;
    for (int64_t group = 0; group < problem.groups; ++group) total += sums[item++].total;
    squares[sample] += total;
  }
}

template void add_outer_product_norms(const ThreadPool&, const OuterProducts&, float*);
template void add_outer_product_norms(const ThreadPool&, const OuterProducts&, double*);

}  // namespace fastmine
