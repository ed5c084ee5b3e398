// Which references a search may return: those with other labels, beyond the query's least distance.
#pragma once

#include "cpu/core/batch.h"
#include "cpu/core/simd.h"

namespace fastmine {

// These three are for the searches that leave the rows in the caller's order.

// The query's own row among the references, or −1.
inline int64_t own_row(const Batch& batch, int64_t query) {
  return !batch.refs ? query : batch.self_indices ? batch.self_indices[query] : -1;
}

inline bool share_a_label(const Batch& batch, int64_t query, int64_t ref) {
  if (!batch.labels) return false;
  const int64_t *ref_labels = batch.refs ? batch.ref_labels : batch.labels,
                words = batch.label_words;
  if (!words) return batch.labels[query] == ref_labels[ref];
  int64_t shared = 0;
  for (int64_t w = 0; w < words; ++w)
    shared |= batch.labels[query * words + w] & ref_labels[ref * words + w];
  return shared;
}

template <class Body>
void each_sharing_a_label(const Batch& batch, int64_t query, Body body) {
  int64_t ref = 0;
  const int64_t* ref_labels = batch.refs ? batch.ref_labels : batch.labels;
  for (; !batch.label_words && ref + kLanes<int64_t> <= batch.ref_count; ref += kLanes<int64_t>)
    each_bit(bits(load(ref_labels + ref) == batch.labels[query]),
             [&](int bit) { body(ref + bit); });
  for (; ref < batch.ref_count; ++ref) {
    if (share_a_label(batch, query, ref)) body(ref);
  }
}

// The batch's `beyond`, by the caller's row.
template <class T>
class Beyond {
 public:
  Beyond() = default;
  explicit Beyond(const Batch& batch)
      : values_(static_cast<const T*>(batch.beyond)), metric_(batch.metric) {}

  explicit operator bool() const { return values_; }
  T operator[](int64_t query) const { return values_ ? values_[query] : -kInfinity<T>; }

  // A distance is compared as the caller will get it, rounded to T.
  bool admits(int64_t query, double distance) const { return T(distance) > (*this)[query]; }

  // Euclidean distances up to which none is admitted, and above which all are.
  std::pair<double, double> lengths(int64_t query) const {
    const double d = (*this)[query];
    if (d < 0) return {-kInfinity<double>, -kInfinity<double>};
    const double length =
        metric_ == Metric::kEuclidean ? d : std::sqrt(metric_ == Metric::kCosine ? 2 * d : d);
    return {length * (1 - 1e-6), length * (1 + 1e-6)};
  }

 private:
  const T* values_ = nullptr;
  Metric metric_ = Metric::kSquared;
};

}  // namespace fastmine
