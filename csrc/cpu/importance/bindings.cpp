// Tensors arrive as addresses; fastmine/backends/cpu/importance.py has checked them.
#include <tuple>

#include "common/python_fields.h"
#include "kernels.h"

namespace fastmine {
namespace {

using Address = uintptr_t;
using FactorFields = std::tuple<Address, int64_t, int64_t, Address, Address, int64_t>;

ParallelFor parallel_for = nullptr;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Factor factor(const FactorFields& fields) {
  const auto [data, sample_stride, group_stride, positions, features, width] = fields;
  return {at<void>(data),         sample_stride,         group_stride,
          at<int64_t>(positions), at<int64_t>(features), width};
}

template <class T>
void norms(int threads, FactorFields inputs, FactorFields grads, int64_t samples, int64_t groups,
           int64_t length, bool gram, bool biased, double cancelled, Address squares) {
  const OuterProducts problem{factor(inputs), factor(grads), samples, groups,
                              length,         gram,          biased,  cancelled};
  add_outer_product_norms(ThreadPool{parallel_for, threads, {}}, problem, at<T>(squares));
}

template <class T>
void scales(int threads, Address inputs, Address grads, int64_t samples, int64_t length,
            int64_t channels, int64_t groups, bool centred, bool biased, double eps,
            Address squares) {
  add_scale_norms(ThreadPool{parallel_for, threads, {}},
                  {samples, length, channels, groups, centred, biased, eps}, at<T>(inputs),
                  at<T>(grads), at<T>(squares));
}

void classifier(int threads, py::handle logits, py::handle targets, py::handle scores) {
  const Storage storage = storage_of(logits);
  const auto [rows, classes] = shape_of(logits).cast<std::tuple<int64_t, int64_t>>();
  const auto [values, own, out] =
      std::tuple(data_of(logits), data_of<int64_t>(targets), data_of(scores));
  const py::gil_scoped_release unlocked;
  classifier_scores(ThreadPool{parallel_for, threads, {}}, storage, values, own, rows, classes,
                    out);
}

}  // namespace

PYBIND11_MODULE(importance, module) {
  // Zig gives each module its own C++ library, whose exceptions no other module can recognise.
  pybind11::register_local_exception_translator(pybind11::detail::translate_exception);
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("use_threads",
             [](Address address) { parallel_for = reinterpret_cast<ParallelFor>(address); });
  module.def("add_outer_product_norms_float", norms<float>, unlocked);
  module.def("add_outer_product_norms_double", norms<double>, unlocked);
  module.def("add_scale_norms_float", scales<float>, unlocked);
  module.def("add_scale_norms_double", scales<double>, unlocked);
  module.def("classifier_scores", classifier);
}

}  // namespace fastmine
