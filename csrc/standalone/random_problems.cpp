// Runs every CPU kernel on seeded random problems, with no Python, for sanitizers and emulators.
//
// Arrays are exactly as long as they must be, so that any overrun is seen. Each problem on small
// integers prints a digest of its results, which every build must agree on.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/distances/api.h"
#include "cpu/hinge/api.h"
#include "cpu/importance/kernels.h"
#include "cpu/search/api.h"
#include "cpu/softmax/api.h"

using namespace fastmine;

namespace {

std::mt19937 generator;
int64_t below(int64_t limit) { return generator() % limit; }
double uniform() { return generator() / 2147483648.0 - 1; }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

int32_t on_new_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                       void* context) {
  std::vector<std::jthread> threads;
  for (int64_t i = begin + 1; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  body(begin, begin + 1, context);
  return 0;
}

enum Values { kGrid, kRandom, kClusters, kSpecial };

template <class T>
std::vector<T> make_rows(int64_t count, int64_t width, Values kind) {
  std::vector<T> rows(count * width);
  const int64_t clusters = one_of({1, 2, 40});
  const double noise = one_of({0.0, 1e-4});
  for (int64_t i = 0; i < count * width; ++i) {
    const double centre = std::sin(i / width % clusters * 7 + i % width);
    rows[i] = kind == kGrid       ? below(5) - 2
              : kind == kClusters ? centre + noise * uniform()
                                  : uniform();
  }
  using Limits = std::numeric_limits<T>;
  const T special =
      one_of<T>({NAN, INFINITY, Limits::max(), Limits::denorm_min(), 1e-30, 1e13, -0.0});
  const int64_t special_row = below(count);
  if (kind == kSpecial) std::fill_n(rows.begin() + special_row * width, 1 + below(width), special);
  return rows;
}

template <class T>
std::vector<uint16_t> as_bfloat16(const std::vector<T>& values) {
  std::vector<uint16_t> halves(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    halves[i] = std::bit_cast<uint32_t>(float(values[i])) >> 16;
  return halves;
}

std::vector<int64_t> make_integers(int64_t count, int64_t lowest, int64_t limit) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = lowest + below(limit - lowest);
  return values;
}

template <class T>
void print_digest(bool comparable, const std::vector<T>& values) {
  double sum = 0;
  for (size_t i = 0; comparable && i < values.size(); ++i)
    sum += std::fabs(values[i]) * (1 + i % 7);
  std::printf(" %.9g", sum);
}

template <class T>
void try_softmax_kernel(Batch batch, bool comparable, const ThreadPool& pool) {
  const int64_t count = batch.row_count, refs = batch.ref_count;
  SoftmaxRule rule{Form(below(5)), one_of({2.0, 100.0}), 2, 0.5, 0.25, false, 0.5, false, false};
  rule.self_paced = rule.form == Form::kJoint && below(2);
  auto numbers = make_integers(count, 0, refs);
  batch.metric = Metric::kDot, batch.normalize = below(4);
  if (batch.refs && below(2)) {
    batch.labels = numbers.data(), batch.ref_labels = nullptr, batch.label_words = 0;
    if (below(4)) rule.form = Form::kPairs, rule.self_paced = false;
    rule.both_ways = rule.form == Form::kPairs && count <= refs && below(2);
    rule.angular = rule.form == Form::kPairs && !rule.both_ways && batch.normalize && below(2);
    if (rule.both_ways) std::iota(numbers.begin(), numbers.end(), 0), batch.self_indices = nullptr;
  }
  const bool wants_grad = below(6), wants_ref_grad = wants_grad && batch.refs && below(3);
  std::vector<T> costs(count), norms(count), weights(count, 2);
  std::vector<T> grad(count * batch.width), ref_grad(refs * batch.width);
  std::vector<int64_t> counts(kCountEntries), hits(kHitEntries);
  std::vector<double> sums(kSumEntries), slopes(kSlopeEntries);
  try {
    softmax_sums(batch, rule, below(2) ? weights.data() : nullptr,
                 {counts.data(), sums.data(), costs.data(), wants_grad ? grad.data() : nullptr,
                  wants_ref_grad ? ref_grad.data() : nullptr, wants_grad ? norms.data() : nullptr,
                  slopes.data(), hits.data()},
                 pool);
  } catch (NeedsDouble) {
    comparable = false;
  }
  comparable &= batch.normalize;  // or the logits are so large that builds round them apart
  for (const auto& part : {costs, grad, ref_grad, norms}) print_digest(comparable, part);
  print_digest(comparable, counts), print_digest(comparable, sums),
      print_digest(comparable, slopes), print_digest(comparable, hits);
}

template <class T>
void try_metric_kernels(const ThreadPool& pool, int64_t most_rows) {
  const Values kind = one_of({kGrid, kGrid, kRandom, kClusters, kSpecial});
  const Metric metric = Metric(below(4));
  const bool alone = below(2), large = most_rows > 1000,
             exact = kind == kGrid && metric != Metric::kCosine;
  const bool gallery = !alone && !below(4);
  const int64_t count = gallery ? 1 + below(80) : most_rows - below(large ? 50 : most_rows);
  const int64_t refs = alone ? count : 1 + below(gallery ? 3000 : most_rows);
  const int64_t width = 1 + below(one_of({4, 40, 140})), words = one_of({0, 0, 0, 2});
  const int64_t classes = large ? 300 : one_of<int64_t>({1, 2, 9, count});
  const auto rows = make_rows<T>(count, width, kind), ref_rows = make_rows<T>(refs, width, kind);
  const auto labels = make_integers(count * std::max<int64_t>(words, 1), 0, classes);
  const auto ref_labels = make_integers(refs * std::max<int64_t>(words, 1), 0, classes);
  const auto own = make_integers(count, -1, refs);
  const bool halved = sizeof(T) == 4 && !below(4);
  const auto halves = as_bfloat16(rows), ref_halves = as_bfloat16(ref_rows);
  const Batch plain{sizeof(T) == 8 ? Storage::kFloat64
                    : halved       ? Storage::kBFloat16
                                   : Storage::kFloat32,
                    halved ? halves.data() : static_cast<const void*>(rows.data()),
                    alone    ? nullptr
                    : halved ? ref_halves.data()
                             : static_cast<const void*>(ref_rows.data()),
                    count,
                    refs,
                    width,
                    nullptr,
                    nullptr,
                    0,
                    alone || below(2) ? nullptr : own.data(),
                    nullptr,
                    -1,
                    metric,
                    metric == Metric::kCosine || (!exact && below(2))};
  Batch batch = plain;
  batch.labels = labels.data(), batch.ref_labels = ref_labels.data(), batch.label_words = words;
  for (int i = 0; i < 3; ++i) try_softmax_kernel<T>(batch, exact, pool);

  std::vector<T> grad(rows.size()), ref_grad(ref_rows.size()), norms(count), weights(count, 2);
  const Pick picks[2] = {{true, -INFINITY, INFINITY, false},
                         {false, -INFINITY, INFINITY, !below(4)}};
  std::vector<int64_t> picked(2 * count);
  extremes(batch, picks[0], picks[1], picked.data(), pool);
  print_digest(exact, picked);

  const bool small = count * refs < 20000;
  TripletRule rule{Mining::kExtremes,
                   1,
                   small && below(2),
                   small && below(2),
                   one_of<double>({-INFINITY, 0}),
                   one_of<double>({INFINITY, 1, 3}),
                   picks[0],
                   picks[1]};
  const PairRule pair_rule{0,   3,         int(1 + below(2)),
                           0.5, -INFINITY, one_of<double>({INFINITY, -INFINITY})};
  for (int kind = 0; kind < 4; ++kind) {
    if (large && kind > 0 && below(3)) continue;
    const bool pairs = kind == 3;
    if (!pairs) rule.mining = Mining(kind);
    Batch used = batch;
    const int64_t listed_count = below(one_of({5, 900, 9000}));
    std::vector<int64_t> listed;
    for (int64_t limit : {count, refs, pairs ? 2 : refs}) {
      for (int64_t i = 0; i < listed_count; ++i) listed.push_back(below(limit));
    }
    if (!below(4)) {
      used = plain;
      used.self_indices = nullptr, used.listed = listed.data(), used.listed_count = listed_count;
    }
    const bool per_anchor = !below(4), wants_grad = below(6);
    const bool weighted = per_anchor && below(2), wants_ref_grad = wants_grad && !alone && below(2);
    std::vector<T> costs(count);
    std::vector<int64_t> counts(kCountEntries);
    std::vector<double> sums(kSumEntries);
    hinge_sums(used, pairs ? Rule(pair_rule) : Rule(rule), weighted ? weights.data() : nullptr,
               {counts.data(), sums.data(), per_anchor ? costs.data() : nullptr,
                wants_grad ? grad.data() : nullptr, wants_ref_grad ? ref_grad.data() : nullptr,
                wants_grad ? norms.data() : nullptr},
               pool);
    for (const auto& part : {costs, grad, ref_grad, norms}) print_digest(exact, part);
    print_digest(exact, counts), print_digest(exact, sums);
  }

  Batch whole = plain;
  whole.self_indices = nullptr;
  std::vector<T> matrix(count * refs), upstream(count * refs, 1);
  distances(whole, matrix.data(), pool);
  distances_gradient(whole, matrix.data(), upstream.data(), grad.data(),
                     alone || !below(3) ? nullptr : ref_grad.data(), pool);
  for (const auto& part : {matrix, grad, ref_grad}) print_digest(exact, part);

  const Layouts layouts{{batch.storage, width}, {batch.storage, width}};
  if (refs > 1) {
    const int64_t k = 1 + below(std::min<int64_t>(refs - 1, one_of({1, 3, 12, 400})));
    std::vector<T> found(count * k);
    std::vector<int64_t> indices(count * k);
    nearest(plain, k, found.data(), indices.data(), pool);
    print_digest(exact, indices);
    const auto bounds = make_integers(count, -1, 4 * width);
    const std::vector<T> beyond(bounds.begin(), bounds.end());
    Batch narrowed = below(3) ? batch : plain;
    if (below(3)) narrowed.beyond = beyond.data();
    nearest(narrowed, k, found.data(), indices.data(), pool);
    print_digest(exact, indices);
    const std::vector<double> wide_bounds(bounds.begin(), bounds.end());
    std::vector<double> scanned(count * k);
    if (narrowed.beyond) narrowed.beyond = wide_bounds.data();
    scan_nearest(narrowed, layouts, k, scanned.data(), indices.data(), pool);
    print_digest(exact, indices);
  }
  const auto groups = make_integers(count, 0, 3), ref_groups = make_integers(refs, 0, 3);
  std::vector<double> ranked(kRankEntries * count);
  const int64_t* own_groups = below(2) ? groups.data() : nullptr;
  const bool whole_ranking = below(2);
  match_ranks(batch, own_groups, ref_groups.data(), whole_ranking, ranked.data(), pool);
  print_digest(exact && whole_ranking, ranked);
  if (metric != Metric::kDot) {
    scan_match_ranks(batch, layouts, own_groups, ref_groups.data(), ranked.data(), pool);
    print_digest(exact, ranked);
  }
  if (small) {
    std::vector<int64_t> triplets;
    auto allocate = [&](int64_t total) {
      return (triplets = std::vector<int64_t>(3 * total)).data();
    };
    rule.mining = one_of({Mining::kSemihard, Mining::kBand});
    list_triplets(batch, rule, allocate, pool);
    print_digest(exact, triplets);
  }
}

template <class T>
void try_importance_kernels(const ThreadPool& pool) {
  const Values kind = one_of({kGrid, kSpecial});
  const int64_t samples = 1 + below(20), groups = 1 + below(2), length = 1 + below(one_of({2, 80}));
  std::vector<T> data[2], results(samples);
  std::vector<int64_t> positions[2], features[2];
  Factor factors[2];
  for (int side : {0, 1}) {
    const int64_t width = 1 + below(80);
    const bool transposed = below(2);
    data[side] = make_rows<T>(samples * groups, length * width, kind);
    for (int64_t t = 0; t < length; ++t) positions[side].push_back(transposed ? t : t * width);
    for (int64_t d = 0; d < width; ++d) features[side].push_back(transposed ? d * length : d);
    factors[side] = {data[side].data(),      groups * length * width, length * width,
                     positions[side].data(), features[side].data(),   width};
  }
  const bool gram = below(2), biased = below(2);
  add_outer_product_norms(
      pool, {factors[0], factors[1], samples, groups, length, gram, biased, 0.01}, results.data());
  print_digest(kind == kGrid, results);

  const int64_t channels = groups * (1 + below(40));
  const auto inputs = make_rows<T>(samples, length * channels, kind);
  const auto grads = make_rows<T>(samples, length * channels, kind);
  results.assign(samples, 0);
  add_scale_norms(pool, {samples, length, channels, gram ? groups : 0, true, biased, 0.01},
                  inputs.data(), grads.data(), results.data());
  print_digest(kind == kGrid, results);

  const int64_t classes = 1 + below(one_of({12, 250, 3000}));
  const auto logits = make_rows<T>(samples, classes, kind);
  const auto targets = make_integers(samples, kind == kGrid ? 0 : -2, classes);
  // Floats may also be read as twice as many rows of either 16-bit type, of which half are used.
  const Storage narrow = kind == kGrid
                             ? Storage::kFloat32
                             : one_of({Storage::kFloat32, Storage::kFloat16, Storage::kBFloat16});
  classifier_scores(pool, sizeof(T) == 8 ? Storage::kFloat64 : narrow, logits.data(),
                    targets.data(), samples, classes, results.data());
  print_digest(kind == kGrid, results);
}

}  // namespace

int main(int, char** arguments) {
  for (int seed = 0; seed < std::atoi(arguments[1]); ++seed) {
    generator.seed(seed);
    const ThreadPool pool{on_new_threads, 1 + seed % 3, {}};
    const int64_t most_rows = seed % 50 == 7 ? 1650 : seed % 5 ? 70 : 420;
    try {
      seed % 4 ? try_importance_kernels<float>(pool) : try_importance_kernels<double>(pool);
      seed % 4 ? try_metric_kernels<float>(pool, most_rows)
               : try_metric_kernels<double>(pool, most_rows);
    } catch (NeedsDouble) {  // both are the kernels' own answers to values out of range
    } catch (const std::overflow_error&) {
    }
    std::printf("\n");
  }
}
