// fastmine._native.cuda. It takes addresses rather than tensors, so it is tied to no torch release.
#include <pybind11/pybind11.h>

#include "cuda/api.h"

namespace fastmine::cuda {
namespace {

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Lays the arrays out from `next` on, and leaves `next` at their end.
Workspace lay_out(int rows, int columns, bool grad, Address& next) {
  constexpr size_t kAlignment = 256;
  return Workspace(rows, columns, grad, [&](size_t bytes) {
    const Address start = next;
    next += divide_up(bytes, kAlignment) * kAlignment;
    return at(start);
  });
}

size_t workspace_bytes(int rows, int columns, bool grad) {
  Address end = 0;
  lay_out(rows, columns, grad, end);
  return end;
}

void run_loss(Address values, int storage, int rows, int columns, Address labels, bool normalize,
              Address workspace, int metric, double margin, bool soft, int reduction,
              Address anchor_weights, Address value, Address totals, Address grad,
              Address grad_norms, int device, Address stream) {
  batch_hard_loss({at(values), Storage(storage), at<int64_t>(labels), normalize},
                  {Metric(metric), margin, soft, Reduction(reduction), at(anchor_weights),
                   at(value), at<double>(totals), at(grad), at(grad_norms)},
                  lay_out(rows, columns, grad != 0, workspace), {device, at(stream)});
}

void run_extremes(Address values, int storage, int rows, int columns, Address labels,
                  bool normalize, Address workspace, Address picks, int device, Address stream) {
  hardest_pairs({at(values), Storage(storage), at<int64_t>(labels), normalize}, at<int64_t>(picks),
                lay_out(rows, columns, false, workspace), {device, at(stream)});
}

void run_classifier_scores(Address values, int storage, int64_t rows, int64_t classes,
                           Address targets, Address scores, int device, Address stream) {
  classifier_scores({at(values), Storage(storage), at<int64_t>(targets), rows, classes}, at(scores),
                    {device, at(stream)});
}

}  // namespace

PYBIND11_MODULE(cuda, module) {
  module.def("require_driver", require_driver);
  module.def("workspace_bytes", workspace_bytes);
  module.def("loss", run_loss);
  module.def("extremes", run_extremes);
  module.def("classifier_scores", run_classifier_scores);
}

}  // namespace fastmine::cuda
