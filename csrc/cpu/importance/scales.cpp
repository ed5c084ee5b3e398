// ‖Σ_t g_t ∘ x̂_t‖² + ‖Σ_t g_t‖² for each sample: the share of a normalisation layer's scale and
// shift, where x̂ is the standardised input and g the output's gradient.
//
// x̂ is never stored. Variances are sums of squares about the mean, and sums over positions move to
// double after every short run.
#include "cpu/core/buffer.h"
#include "cpu/core/simd.h"
#include "kernels.h"

namespace fastmine {
namespace {

constexpr int64_t kRun = 64;

// Sums over a sample's positions, for each channel.
template <class T>
class ChannelSums {
 public:
  ChannelSums(int64_t channels, int kinds)
      : stride_(round_up(channels, kLanes<T>)),
        size_(kinds * stride_),
        runs_(size_, 0),
        totals_(size_) {}

  template <class Body>
  void over(int64_t length, Body add_position) {
    std::fill_n(totals_.data(), size_, 0.0);
    for (int64_t first = 0; first < length; first += kRun) {
      for (int64_t t = first; t < std::min(length, first + kRun); ++t) add_position(t);
      for (int64_t i = 0; i < size_; ++i) totals_[i] += std::exchange(runs_[i], 0);
    }
  }
  FASTMINE_INLINE void add(int kind, int64_t channel, Vec<T> terms) {
    T* run = runs_ + kind * stride_ + channel;
    store(run, load(run) + terms);
  }
  double total(int kind, int64_t channel) const { return totals_[kind * stride_ + channel]; }

 private:
  int64_t stride_, size_;
  Buffer<T> runs_;
  Buffer<double> totals_;
};

enum { kOfScale, kOfShift, kOfInput, kKinds };

template <class T>
double per_position(const Normalisation& layer, const T* x, const T* g, ChannelSums<T>& sums) {
  const int64_t width = layer.channels;
  sums.over(layer.length, [&](int64_t t) {
    const T *row = x + t * width, *grad = g + t * width;
    Vec<T> sum{}, squares{};
    each_vector<kLanes<T>>(width, [&](int64_t c, int64_t n) { sum += load_first(row + c, n); });
    const T mean = layer.centred ? lane_sum(sum) / width : 0;
    each_vector<kLanes<T>>(width, [&](int64_t c, int64_t n) {
      const Vec<T> centred = iota<T>() < T(n) ? load_first(row + c, n) - mean : Vec<T>{};
      squares = fma(centred, centred, squares);
    });
    const T scale = 1 / std::sqrt(lane_sum(squares) / width + T(layer.eps));
    each_vector<kLanes<T>>(width, [&](int64_t c, int64_t n) {
      const Vec<T> slope = load_first(grad + c, n);
      sums.add(kOfScale, c, (load_first(row + c, n) - mean) * scale * slope);
      sums.add(kOfShift, c, slope);
    });
  });
  double total = 0;
  for (int64_t c = 0; c < width; ++c) total += sums.total(kOfScale, c) * sums.total(kOfScale, c);
  return total;
}

template <class T>
double per_group(const Normalisation& layer, const T* x, const T* g, ChannelSums<T>& sums,
                 T* means) {
  const int64_t width = layer.channels, size = width / layer.groups;
  const auto mean_of_group = [&](int64_t first) {
    double sum = 0;
    for (int64_t c = first; c < first + size; ++c) sum += sums.total(kOfInput, c);
    return sum / (size * layer.length);
  };
  sums.over(layer.length, [&](int64_t t) {
    each_vector<kLanes<T>>(width, [&](int64_t c, int64_t n) {
      sums.add(kOfInput, c, load_first(x + t * width + c, n));
    });
  });
  for (int64_t c = 0; c < width; c += size) std::fill_n(means + c, size, mean_of_group(c));
  sums.over(layer.length, [&](int64_t t) {
    each_vector<kLanes<T>>(width, [&](int64_t c, int64_t n) {
      const Vec<T> centred = load_first(x + t * width + c, n) - load_first(means + c, n);
      const Vec<T> slope = load_first(g + t * width + c, n);
      sums.add(kOfScale, c, centred * slope);
      sums.add(kOfShift, c, slope);
      sums.add(kOfInput, c, centred * centred);
    });
  });
  double total = 0;
  for (int64_t first = 0; first < width; first += size) {
    double squares = 0;
    for (int64_t c = first; c < first + size; ++c) {
      squares += sums.total(kOfScale, c) * sums.total(kOfScale, c);
    }
    total += squares / (mean_of_group(first) + layer.eps);
  }
  return total;
}

}  // namespace

template <class T>
void add_scale_norms(const ThreadPool& pool, const Normalisation& layer, const T* inputs,
                     const T* grads, T* squares) {
  const int64_t size = layer.length * layer.channels;
  pool.sized_for(8.0 * size * layer.samples)
      .run_ranges(layer.samples, ceil_div(16384, size), [&](int64_t sample, int64_t end, int) {
        ChannelSums<T> sums(layer.channels, kKinds);
        Buffer<T> means(layer.channels);
        for (; sample < end; ++sample) {
          const T *x = inputs + sample * size, *g = grads + sample * size;
          double total = layer.groups ? per_group(layer, x, g, sums, means.data())
                                      : per_position(layer, x, g, sums);
          for (int64_t c = 0; c < layer.channels * layer.biased; ++c) {
            total += sums.total(kOfShift, c) * sums.total(kOfShift, c);
          }
          squares[sample] += total;
        }
      });
}

template void add_scale_norms(const ThreadPool&, const Normalisation&, const float*, const float*,
                              float*);
template void add_scale_norms(const ThreadPool&, const Normalisation&, const double*, const double*,
                              double*);

}  // namespace fastmine
