// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "cpu/search/picks.h"
#include "dense_loss.h"
#include "listed_rules.h"
#include "listing.h"
#include "pair_rules.h"

namespace fastmine {

namespace {

// In entries of a whole row, a listed distance costs about 16, and preparing a row 100.
bool is_short_list(const Batch& batch, int distances_each) {
  const double rows = batch.row_count, refs = batch.ref_count;
  return 16.0 * distances_each * batch.listed_count < rows * refs + 100 * (rows + refs);
}

void check_indices(const Batch& batch, bool pairs) {
  if (batch.self_indices) check_range(batch.self_indices, batch.row_count, -1, batch.ref_count);
  const int64_t count = batch.listed_count;
  const int64_t limits[] = {batch.row_count, batch.ref_count, pairs ? 2 : batch.ref_count};
  for (int i = 0; count > 0 && i < 3; ++i)
    check_range(batch.listed + i * count, count, 0, limits[i]);
}

template <template <class> class Dense, class T, class... Arguments>
void run_dense(const Points<T>& points, HingeOutput<T>& output, const Arguments&... arguments) {
  const DistanceRows<T> rows(points);
  dense_loss(Dense<T>(rows, output, arguments...), rows, output);
}

template <template <class> class Dense, class T, class AnyRule>
void run_listed(const Batch& batch, const Points<T>& points, const AnyRule& rule,
                HingeOutput<T>& output) {
  if (!is_short_list(batch, kEdgesEach<AnyRule>))
    return run_dense<Dense>(points, output, rule, batch);
  auto item = [&](int64_t i) { return listed_item(batch, i); };
  sparse_loss(points, rule, batch.listed_count, item, output);
}

template <class T>
void apply(const PairRule& rule, const Batch& batch, const Points<T>& points,
           HingeOutput<T>& output) {
  if (batch.listed_count >= 0) return run_listed<ListedPairs>(batch, points, rule, output);
  if (UpperTrianglePairs<T>::applies(points, output))
    return run_dense<UpperTrianglePairs>(points, output, rule);
  run_dense<AllPairs>(points, output, rule);
}

template <class T>
void apply(const TripletRule& rule, const Batch& batch, const Points<T>& points,
           HingeOutput<T>& output) {
  if (batch.listed_count >= 0) return run_listed<ListedTriplets>(batch, points, rule, output);
  switch (rule.mining) {
    case Mining::kExtremes: {
      const Buffer<Picks> picks = find_picks(points, rule.positive, rule.negative);
      auto item = [&](int64_t a) { return Item{a, picks[a].positive, picks[a].negative}; };
      return sparse_loss(points, rule, batch.row_count, item, output);
    }
    case Mining::kSemihard:
      return run_dense<SemihardTriplets>(points, output, rule);
    case Mining::kBand:
      if (CountedBand<T>::applies(rule)) return run_dense<CountedBand>(points, output, rule);
      return run_dense<EnumeratedBand>(points, output, rule);
  }
  throw std::invalid_argument("unknown rule");
}

}  // namespace

void hinge_sums(const Batch& batch, const Rule& rule, const void* anchor_weights,
                const LossSums& result, const ThreadPool& pool) {
  check_indices(batch, std::holds_alternative<PairRule>(rule));
  with_points(batch, pool, [&]<class T>(const Points<T>& points) {
    HingeOutput<T> output(points, anchor_weights, result);
    if (!points.finite) return write_not_finite<T>(result, batch);
    // A sum over many triplets could overflow a float, although their mean would not.
    if (sizeof(T) == 4 && !points.fits_float) throw NeedsDouble{};
    std::visit([&](const auto& own) { apply(own, batch, points, output); }, rule);
  });
}

void list_triplets(const Batch& batch, const TripletRule& rule,
                   const std::function<int64_t*(int64_t)>& allocate, const ThreadPool& pool) {
  with_points(batch, pool, [&](const auto& points) {
    require_finite(points.finite);
    list_rule(points, rule, allocate);
  });
}

}  // namespace fastmine
