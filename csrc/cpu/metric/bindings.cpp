// The Python face of api.h. Tensors arrive as addresses, already checked.
#include <pybind11/pybind11.h>

#include <chrono>
#include <tuple>

#include "api.h"
#include "cpu/instruction_sets.h"

namespace py = pybind11;
using namespace fastmine;

namespace {

using Address = uintptr_t;
using BatchFields = std::tuple<int, Address, Address, int64_t, int64_t, int64_t, Address, Address,
                               int64_t, Address, Address, int64_t, int, bool>;
using RuleFields = std::tuple<double, double, double, double, double, double>;
using PickFields = std::tuple<bool, double, double, bool>;

ParallelFor torch_parallel_for = nullptr;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Batch to_batch(const BatchFields& fields) {
  const auto [storage, rows, refs, row_count, ref_count, width, labels, ref_labels, label_words,
              self_indices, listed, listed_count, metric, normalize] = fields;
  return {Storage(storage),
          at(rows),
          at(refs),
          row_count,
          ref_count,
          width,
          at<int64_t>(labels),
          at<int64_t>(ref_labels),
          label_words,
          at<int64_t>(self_indices),
          at<int64_t>(listed),
          listed_count,
          Metric(metric),
          normalize};
}

TripletRule to_triplet_rule(const RuleFields& fields) {
  const auto [unused, margin, soft, swap, low, high] = fields;
  return {margin, soft != 0, swap != 0, low, high};
}

PairRule to_pair_rule(const RuleFields& fields) {
  const auto [positive_margin, negative_margin, power, weight, beyond, within] = fields;
  return {positive_margin, negative_margin, int(power), weight, beyond, within};
}

Pick to_pick(const PickFields& fields) {
  const auto [farthest, low, high, semihard] = fields;
  return {farthest, low, high, semihard};
}

// Runs a kernel without the interpreter's lock, taking it back now and then for Ctrl-C and to
// report progress. Returns false if the kernel needs doubles.
template <class Kernel>
bool run(int threads, py::handle progress, Kernel kernel) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval{50};
  auto due = Clock::now() + kInterval;
  auto poll = [&](double share) {
    if (Clock::now() < due) return;
    py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw py::error_already_set();
    if (!progress.is_none()) progress(share);
    due = Clock::now() + kInterval;
  };
  py::gil_scoped_release unlocked;
  try {
    kernel(Team{torch_parallel_for, threads, poll});
  } catch (NeedsDouble) {
    return false;
  }
  return true;
}

}  // namespace

PYBIND11_MODULE(metric, module) {
  module.def("instruction_sets", supported_instruction_sets);
  module.def("use_threads",
             [](Address address) { torch_parallel_for = reinterpret_cast<ParallelFor>(address); });

  module.def("loss", [](BatchFields batch, int threads, int mining, RuleFields rule, int reduction,
                        Address anchor_weights, Address value, Address totals, Address grad,
                        Address ref_grad, Address grad_norms) {
    Objective objective{Mining(mining), {}, {}, Reduction(reduction), at(anchor_weights)};
    if (objective.mining == Mining::kPairs) {
      objective.pairs = to_pair_rule(rule);
    } else {
      objective.triplets = to_triplet_rule(rule);
    }
    const LossResult result{at(value), at<double>(totals), at(grad), at(ref_grad), at(grad_norms)};
    return run(threads, Py_None,
               [&](const Team& team) { loss(to_batch(batch), objective, result, team); });
  });

  module.def("extremes", [](BatchFields batch, int threads, PickFields positive,
                            PickFields negative, Address picks, py::handle progress) {
    return run(threads, progress, [&](const Team& team) {
      extremes(to_batch(batch), to_pick(positive), to_pick(negative), at<int64_t>(picks), team);
    });
  });

  module.def("list_triplets", [](BatchFields batch, int threads, int mining, RuleFields rule,
                                 py::handle allocate, py::handle progress) {
    auto make_room = [&](int64_t count) {
      py::gil_scoped_acquire locked;
      return at<int64_t>(allocate(count).cast<Address>());
    };
    return run(threads, progress, [&](const Team& team) {
      list_triplets(to_batch(batch), Mining(mining), to_triplet_rule(rule), make_room, team);
    });
  });

  module.def("nearest", [](BatchFields batch, int threads, int64_t k, Address found,
                           Address indices, py::handle progress) {
    return run(threads, progress, [&](const Team& team) {
      nearest(to_batch(batch), k, at(found), at<int64_t>(indices), team);
    });
  });

  module.def("distances", [](BatchFields batch, int threads, Address matrix) {
    return run(threads, Py_None,
               [&](const Team& team) { distances(to_batch(batch), at(matrix), team); });
  });

  module.def("distances_gradient", [](BatchFields batch, int threads, Address matrix,
                                      Address upstream, Address grad, Address ref_grad) {
    return run(threads, Py_None, [&](const Team& team) {
      distances_gradient(to_batch(batch), at(matrix), at(upstream), at(grad), at(ref_grad), team);
    });
  });
}
