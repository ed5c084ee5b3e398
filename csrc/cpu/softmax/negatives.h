// The negatives of a stripe of anchors: N = LSEₙ(zₙ), and then the gradient Σ w·v, w = ∂L/∂N·∂N/∂s.
//
// The first pass makes the similarities a tile at a time, and keeps them. The second turns each
// tile into weights, and multiplies those by the rows of either side. That is three products in
// all. A batch without references visits only a triangle of tiles, each of which serves its rows
// and its columns, with W + Wᵀ for weights: one and a half products.
//
// A tile has a line for each reference, and the anchors lie along the lanes. A task takes a block
// of references through all the stripe's anchors. Tasks add to a block of anchors in their own
// order, so the result does not depend on the number of threads.
#pragma once

#include <vector>

#include "cpu/core/weighted_rows.h"
#include "gradients.h"
#include "local_origins.h"
#include "log_sum_exp.h"
#include "rounding.h"

namespace fastmine {

constexpr int64_t kBlock = 192;              // the most rows of either side in a tile
constexpr int64_t kMostKeptBytes = 1 << 27;  // of similarities, from one pass to the next

// How many anchors make a stripe. If the references have log-sum-exps too, no weight is known
// before every anchor has been seen.
template <class T>
int64_t stripe_height(const UnitRows<T>& rows, bool both_sides) {
  if (both_sides) return rows.anchor_count;
  // Each stripe prepares the references anew. Past a few blocks, it is better that it stays in
  // cache.
  const int64_t room = kMostKeptBytes / (rows.ref_count * sizeof(T));
  const int64_t wanted = std::clamp<int64_t>(room / 6, 3 * kBlock, 8 * kBlock);
  const int64_t most = std::max<int64_t>(std::min(room, wanted) / kLanes<T>, 1) * kLanes<T>;
  const int64_t stripes = ceil_div(rows.anchor_count, most);
  return std::min(most, round_up(ceil_div(rows.anchor_count, stripes), kTileVectors * kLanes<T>));
}

template <class T, bool SelfPaced>
class Negatives {
 public:
  // The anchors are [first, first + count). `both_ways` gives the references log-sum-exps as well.
  Negatives(const UnitRows<T>& rows, const SoftmaxRule& rule, int64_t first, int64_t count,
            const LocalOrigins<T>& origins, Gradients<T>& gradients)
      : rows_(rows),
        origins_(origins),
        gradients_(gradients),
        logits_{rule.scale, rows.centre_square - rule.negative_offset,
                rows.centre_square + rule.negative_offset},
        both_ways_(rule.both_ways),
        first_(first),
        count_(count),
        lanes_(round_up(count, kLanes<T>)),
        anchor_step_(rows.alone ? triangle_step(count) : kBlock),
        anchor_blocks_(ceil_div(count, anchor_step_)),
        ref_blocks_(rows.alone ? anchor_blocks_ : block_count(rows.ref_count)),
        chain_(chain_length(rule.scale * (1 + SelfPaced), rows.width)),
        anchors_(count * rows.stride),
        panels_(round_up(count, kPanel) * rows.width),
        offsets_(lanes_, -kInfinity<T>),
        of_anchors_(logits_, count),
        of_refs_(logits_, both_ways_ || rows.alone ? rows.ref_count : 0),
        slopes_(lanes_ * (1 + both_ways_), Softmax{}),
        kept_starts_(ref_blocks_ + 1, 0),
        squares_{Buffer<double>(ref_blocks_, 0.0), Buffer<double>(ceil_div(count, kPanel))} {
    for (int64_t block = 0; block < ref_blocks_; ++block) {
      kept_starts_[block + 1] = kept_starts_[block] + refs_in(block) * (lanes_ - first_kept(block));
    }
    // What is too large to keep is made a second time.
    const int64_t entries = kept_starts_[ref_blocks_];
    if (gradients.of_anchors && entries * int64_t{sizeof(T)} <= kMostKeptBytes)
      kept_ = Buffer<T>(entries);
    prepare_anchors();
    each_ref_block([&](Task& task) { summarize_block(task); });
    const int64_t tiles = ref_blocks_ + anchor_blocks_ + rows.anchor_count / count;
    rounding_ = Rounding::of(rows, rule, {chain_, kBlock, tiles}, reach(false), reach(true));
  }

  const Rounding& rounding() const { return rounding_; }

  LogSumExp of_anchor(int64_t anchor) const { return of_anchors_[anchor - first_]; }
  LogSumExp of_ref(int64_t slot) const { return of_refs_[slot]; }

  // Sets ∂L/∂N for an anchor's log-sum-exp, or for that of the reference with its number.
  void set_slope(int64_t anchor, bool of_ref, const LogSumExp& own, double slope) {
    slopes_[of_ref * lanes_ + anchor - first_] = {own.top, slope * logits_.scale / own.sum};
  }

  void add_gradients() {
    scale_factors();
    if (origins_.any()) {
      local_anchors_ = Buffer<T>(count_ * origins_.stride());
      rows_.pool.run_ranges(count_, kBlock, [&](int64_t begin, int64_t end, int) {
        origins_.write_offsets(rows_.first_anchor + first_ + begin, end - begin,
                               anchor_terms()[begin]);
      });
    }
    sums_ = Buffer<T>(count_ * origins_.stride());
    weight_sums_ = Buffer<T>(lanes_, T(0));
    each_ref_block([&](Task& task) { differentiate_block(task); });
  }

  // Afterwards, for each anchor.
  void write_gradient(int64_t anchor) {
    const int64_t i = anchor - first_;
    finish_row(rows_.first_anchor + anchor, sums()[i], weight_sums_[i], anchors()[i],
               anchor_terms()[i]);
  }

 private:
  using V = Vec<T>;
  static constexpr int64_t kPanel = kTileVectors * kLanes<T>;

  // A negative's weight is factor·2^(rate·(level − top))·α.
  struct Softmax {
    double top = std::numeric_limits<T>::max(), factor = 0;
  };

  // A block of references, and scratch space.
  struct Task {
    int64_t number, first, count;
    Strided<T> refs;
    T* offsets;
    Buffer<T> tile;
    std::atomic<int64_t>* turns;
  };

  // The part of a task's lines that lies in one block of anchors, counted from the stripe's first.
  struct Tile {
    int64_t block, first, count, lanes;
    bool diagonal, empty;
  };

  // The scale multiplies a product's rounding error, which short chains of additions limit.
  static int64_t chain_length(double scale, int64_t width) {
    return scale <= 32 ? 2 * kChain : scale <= 64 || width > 1024 ? kChain : kChain / 2;
  }

  // Smaller blocks give more tasks, and waste less on the diagonal.
  static int64_t triangle_step(int64_t count) {
    if (count <= 96) return round_up(count, kPanel);
    return std::min(kBlock, round_up(ceil_div(count, 14), round_up(48, kPanel)));
  }

  // Blocks of references are of nearly one size, and their number suits the usual numbers of
  // threads.
  static int64_t block_count(int64_t refs) {
    return refs <= 96 ? 1 : round_up(ceil_div(refs, kBlock), 4);
  }

  int64_t first_ref(int64_t block) const {
    constexpr int64_t kUnit = std::lcm(kTileRows, kDoubles);
    const int64_t refs = rows_.ref_count;
    return std::min(refs, rows_.alone ? block * anchor_step_
                                      : ceil_div(refs, kUnit) * block / ref_blocks_ * kUnit);
  }

  int64_t refs_in(int64_t block) const { return first_ref(block + 1) - first_ref(block); }

  // The anchors before this have no tile with a block of references, or only empty ones.
  int64_t first_kept(int64_t block) const {
    if (!rows_.alone) return 0;
    const int64_t first = first_ref(block), class_end = rows_.anchors[first].end;
    return std::max(first, class_end / anchor_step_ * anchor_step_);
  }

  Strided<T> anchors() const { return {anchors_, rows_.stride}; }
  // The rows that the gradient's products add up.
  Strided<T> anchor_terms() const {
    return {origins_.any() ? local_anchors_ : anchors_, origins_.stride()};
  }
  Strided<T> sums() const { return {sums_, origins_.stride()}; }
  int64_t tile_stride() const { return UnitRows<T>::odd_lines(std::min(anchor_step_, lanes_)); }

  // The length of the longest centred row among the anchors, or the references.
  double reach(bool of_anchors) const {
    const bool side = of_anchors || rows_.alone;
    const double* squares = squares_[side];
    return std::sqrt(
        *std::max_element(squares, squares + (side ? ceil_div(count_, kPanel) : ref_blocks_)));
  }

  void prepare_anchors() {
    const int64_t step = round_up(ceil_div(count_, 16), kPanel);
    rows_.pool.run_ranges(count_, step, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; i += kPanel) {
        const int64_t count = std::min(kPanel, end - i);
        squares_[1][i / kPanel] =
            rows_.write_centred(rows_.first_anchor + first_ + i, count, anchors()[i], offsets_ + i);
        transpose_to_panel<kPanel>(anchors()[i], rows_.stride, count, rows_.width,
                                   panels_ + i * rows_.width);
      }
    });
  }

  template <class Body>
  void each_ref_block(Body body) {
    std::vector<std::atomic<int64_t>> turns(anchor_blocks_);
    auto run = [&](int64_t block, int) {
      const int64_t first = first_ref(block), count = refs_in(block);
      const Buffer<T> refs(rows_.alone ? 0 : count * rows_.stride);
      T offsets[kBlock];
      Task task{.number = block,
                .first = first,
                .count = count,
                .refs = {rows_.alone ? anchors()[first] : refs, rows_.stride},
                .offsets = rows_.alone ? offsets_ + first : offsets,
                .tile = Buffer<T>(count * tile_stride()),
                .turns = turns.data()};
      if (!rows_.alone) squares_[0][block] = rows_.write_centred(first, count, refs, offsets);
      body(task);
    };
    rows_.pool.run(ref_blocks_, run, 0, 1);
  }

  // Every task starts at the last block, so that none waits for long. A diagonal tile comes last.
  template <class Body>
  void each_tile(const Task& task, Body body) const {
    for (int64_t block = anchor_blocks_; block-- > (rows_.alone ? task.number : 0);) {
      ThreadPool::stop_if_asked();
      const int64_t first = block * anchor_step_, count = std::min(anchor_step_, count_ - first);
      auto all_positive = [&](int64_t i) {
        const Relations::Anchor& anchor = rows_.anchors[first_ + i];
        return anchor.begin <= task.first && task.first + task.count <= anchor.end;
      };
      body(Tile{.block = block,
                .first = first,
                .count = count,
                .lanes = round_up(count, kLanes<T>),
                .diagonal = rows_.alone && block == task.number,
                .empty = all_positive(first) && all_positive(first + count - 1)});
    }
  }

  static bool has_turn(const Task& task, const Tile& tile) {
    return task.turns[tile.block].load(std::memory_order_acquire) == task.number;
  }

  // Runs `add` once every earlier task has had its turn with the tile's anchors. Those tasks have
  // all been started. After a diagonal tile, no other task will touch its anchors.
  template <class Add>
  static void in_turn(const Task& task, const Tile& tile, Add add) {
    while (!has_turn(task, tile)) {
      ThreadPool::stop_if_asked();
      std::this_thread::yield();
    }
    add();
    task.turns[tile.block].store(task.number + 1, std::memory_order_release);
  }

  Strided<T> place_of(const Task& task, const Tile& tile) const {
    if (!kept_.data()) return {task.tile, tile_stride()};
    const int64_t before = tile.first - first_kept(task.number);
    return {kept_ + kept_starts_[task.number] + before * task.count, tile.lanes};
  }

  // Writes s − c·c for the tile's negatives, and −∞ for the rest.
  __attribute__((noinline)) void write_similarities(const Task& task, const Tile& tile,
                                                    Strided<T> out) const {
    const int64_t width = rows_.width, lines = task.count;
    const int64_t chain = ceil_div(width, ceil_div(width, chain_));
    const Strided<T> refs = task.refs;
    const T* ref_offsets = task.offsets;
    for (int64_t i = 0; i < tile.lanes; i += kPanel) {
      const T *panel = panels_ + (tile.first + i) * width, *offsets = offsets_ + tile.first + i;
      with_count<kTileVectors>(
          (tile.lanes - i) / kLanes<T>, [&](auto vectors) FASTMINE_INLINE_LAMBDA {
            constexpr int kVectors = vectors;
            for (int64_t k = 0; k < width; k += chain) {
              for (int64_t j = 0; j < lines; j += kTileRows) {
                const T* from[kTileRows];
                FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
                  from[r] = refs[std::min(j + r, lines - 1)];
                  prefetch_vectors<kVectors>(out.data, (j + r) * out.stride + i);
                }
                V sums[kTileRows][kVectors];
                accumulate_tile(sums, from, 1, panel, kPanel, k, std::min(width, k + chain),
                                MultiplyAdd{});
                FASTMINE_UNROLL for (int r = 0; r < kTileRows; ++r) {
                  if (j + r >= lines) break;
                  FASTMINE_UNROLL for (int v = 0; v < kVectors; ++v) {
                    T* to = out[j + r] + i + v * kLanes<T>;
                    const V before =
                        k ? load(to) : load(offsets + v * kLanes<T>) + ref_offsets[j + r];
                    store(to, before + sums[r][v]);
                  }
                }
              }
            }
          });
    }
    for (int64_t i = 0; i < tile.count; ++i) {
      rows_.each_non_negative(first_ + tile.first + i, task.first, task.first + lines,
                              [&](int64_t slot) { out[slot - task.first][i] = -kInfinity<T>; });
    }
  }

  void summarize_block(const Task& task) {
    each_tile(task, [&](const Tile& tile) {
      if (tile.empty) return in_turn(task, tile, [] {});
      const Strided<T> t = place_of(task, tile);
      write_similarities(task, tile, t);
      T pieces[kMoments * kBlock];
      for (int64_t i = 0; i < tile.lanes; i += kLanes<T>)
        summarize<false>(logits_, t.data + i, t.stride, task.count, pieces + i, kBlock, task.first);
      in_turn(task, tile, [&] { of_anchors_.merge(tile.first, tile.count, pieces, kBlock); });
      if (rows_.alone ? tile.diagonal : !both_ways_) return;
      for (int64_t j = 0; j < task.count; ++j)
        summarize<true>(logits_, t[j], kLanes<T>, tile.lanes / kLanes<T>, pieces + j, kBlock,
                        tile.first);
      of_refs_.merge(task.first, task.count, pieces, kBlock);
    });
    if (rows_.alone) of_anchors_.merge(task.first, task.count, of_refs_);
  }

  // Takes the largest factor out of the weights, and drops those that are negligible beside it.
  // Subnormal weights would be slow, and inexact.
  void scale_factors() {
    const int64_t count = lanes_ * (1 + both_ways_);
    unit_ = std::numeric_limits<double>::min();
    for (int64_t i = 0; i < count; ++i) unit_ = std::max(unit_, std::fabs(slopes_[i].factor));
    tops_ = Buffer<T>(count), factors_ = Buffer<T>(count);
    const double least = std::exp2(double(kLeastPower<T>));
    for (int64_t i = 0; i < count; ++i) {
      const double factor = slopes_[i].factor / unit_;
      const bool dropped = std::fabs(factor) < least;
      tops_[i] = dropped ? Softmax{}.top : slopes_[i].top, factors_[i] = dropped ? 0 : factor;
    }
  }

  // Writes the tile's weights, adds each line's to `line_sums`, and sums each lane's.
  template <bool BothSides>
  __attribute__((noinline)) void write_weights(const Task& task, const Tile& tile, Strided<T> t,
                                               Strided<T> out, T* line_sums, T* lane_sums) const {
    const auto logits = logits_.template in<T>();
    const T *tops = tops_ + tile.first, *factors = factors_ + tile.first;
    const int64_t lanes = tile.lanes;
    std::fill_n(lane_sums, lanes, T(0));
    for (int64_t j = 0; j < task.count; ++j) {
      // References beyond the last anchor have no log-sum-exp of their own.
      const bool has_own = BothSides && task.first + j < count_;
      const int64_t own = both_ways_ * lanes_ + task.first + j;
      const V own_top = splat(has_own ? tops_[own] : std::numeric_limits<T>::max());
      const V own_factor = splat(has_own ? factors_[own] : T(0));
      const T* from = t[j];
      T* to = out[j];
      V sum{};
      for (int64_t i = 0; i < lanes; i += kLanes<T>) {
        const V value = load(from + i), level = logits.level(value);
        V w = exp2_nonpositive(logits.power(level, load(tops + i))) * load(factors + i);
        if (BothSides) w = fma(exp2_nonpositive(logits.power(level, own_top)), own_factor, w);
        if (SelfPaced) w *= logits.weight(value);
        store(to + i, w), store(lane_sums + i, load(lane_sums + i) + w);
        sum += w;
      }
      line_sums[j] += lane_sum(sum);
    }
  }

  void differentiate_block(const Task& task) {
    const int64_t width = origins_.width(), stride = origins_.stride();
    Buffer<T> local_refs;
    if (origins_.any() && !rows_.alone) {
      local_refs = Buffer<T>(task.count * stride);
      origins_.write_offsets(task.first, task.count, local_refs);
    }
    const Strided<T> ref_terms{rows_.alone      ? anchor_terms()[task.first]
                               : origins_.any() ? local_refs
                                                : task.refs.data,
                               stride};
    const bool wants_lines = rows_.alone || gradients_.of_refs;
    const Buffer<T> for_refs(wants_lines * task.count * stride);
    const Buffer<T> for_anchors(std::min(anchor_step_, count_) * stride);
    const Strided<T> ref_sums{for_refs, stride}, w{task.tile, tile_stride()};
    T line_sums[kBlock] = {}, lane_sums[kBlock];
    bool started = false;  // whether `ref_sums` has been written
    // The first task to reach some anchors finds nothing there to add to.
    auto add_to_anchors = [&](int64_t first, int64_t count, const T* part) {
      if (task.number == 0) return void(std::copy_n(part, count * stride, sums()[first]));
      for (int64_t i = 0; i < count; ++i) add_row(sums()[first + i], part + i * stride, width);
    };

    each_tile(task, [&](const Tile& tile) {
      if (tile.empty) {
        return in_turn(task, tile, [&] {
          if (task.number == 0) std::fill_n(sums()[tile.first], tile.count * stride, T(0));
        });
      }
      const Strided<T> t = place_of(task, tile);
      if (!kept_.data()) write_similarities(task, tile, t);
      rows_.alone || both_ways_ ? write_weights<true>(task, tile, t, w, line_sums, lane_sums)
                                : write_weights<false>(task, tile, t, w, line_sums, lane_sums);
      if (wants_lines) {
        weighted_rows<T>(ref_sums, std::exchange(started, true),
                         {w.data, task.count, w.stride, tile.count, 1},
                         {anchor_terms()[tile.first], stride}, width);
      }
      if (tile.diagonal) return in_turn(task, tile, [] {});
      // Rather than wait for its turn, a task sets its part aside. The bits are the same.
      const bool direct = has_turn(task, tile);
      weighted_rows<T>({direct ? sums()[tile.first] : for_anchors, stride},
                       direct && task.number > 0, {w.data, tile.count, 1, task.count, w.stride},
                       ref_terms, width);
      in_turn(task, tile, [&] {
        if (!direct) add_to_anchors(tile.first, tile.count, for_anchors);
        add_row(weight_sums_ + tile.first, lane_sums, tile.lanes);
      });
    });

    if (wants_lines && !started) std::fill_n(ref_sums.data, task.count * stride, T(0));
    if (rows_.alone) {
      add_to_anchors(task.first, task.count, for_refs);
      add_row(weight_sums_ + task.first, line_sums, round_up(task.count, kLanes<T>));
    }
    for (int64_t j = 0; gradients_.of_refs && j < task.count; ++j) {
      finish_row(task.first + j, ref_sums[j], line_sums[j], task.refs[j], ref_terms[j]);
      if (first_ + count_ == rows_.anchor_count) gradients_.measure(task.first + j);
    }
  }

  // Hands on a slot's sums, with a bound on their error. The weights have one sign.
  void finish_row(int64_t slot, T* sums, T weight, const T* y, const T* own_term) const {
    const bool is_anchor = slot >= rows_.first_anchor;
    const double size = std::fabs(weight);
    const double reach = rounding_.reach[!is_anchor] + rows_.normalize * rounding_.reach[is_anchor];
    const double length = origins_.any()
                              ? origins_.to_differences(sums, std::exchange(weight, 0), own_term)
                              : size * reach;
    // Normalisation keeps only a part of each unit row, so a wrong weight moves no more than
    // itself.
    const double of_weights =
        rounding_.weight * (rows_.normalize ? std::min(size, length) : length);
    const double error = of_weights + kRepeatedRounding * rounding_.weighted_sum * length +
                         rounding_.dropped * reach;
    gradients_.add_negatives(slot, sums, weight, unit_, y, !is_anchor && first_ > 0, error);
  }

  const UnitRows<T>& rows_;
  const LocalOrigins<T>& origins_;
  Gradients<T>& gradients_;
  const Logits<SelfPaced> logits_;
  const bool both_ways_;
  const int64_t first_, count_, lanes_, anchor_step_, anchor_blocks_, ref_blocks_, chain_;
  Buffer<T> anchors_, panels_, offsets_;  // y by rows, y by panels, and c·y
  Summaries<SelfPaced> of_anchors_, of_refs_;
  Buffer<Softmax> slopes_;
  Buffer<int64_t> kept_starts_;
  Buffer<double> squares_[2];  // the largest |y|² in each block of references, and panel of anchors
  Buffer<T> kept_, tops_, factors_, sums_, weight_sums_, local_anchors_;
  Rounding rounding_;
  double unit_ = 0;
};

}  // namespace fastmine
