// The Python face of each folder's api.h. A function returns false if its kernel needs doubles.
#include <chrono>

#include "common/python_fields.h"
#include "cpu/distances/api.h"
#include "cpu/hinge/api.h"
#include "cpu/search/api.h"
#include "cpu/softmax/api.h"
#include "instruction_sets.h"

using namespace fastmine;

namespace {

ParallelFor torch_parallel_for = nullptr;

Batch to_batch(py::handle batch) {
  const py::object rows = field(batch, "rows"), refs = field(batch, "refs");
  const py::object labels = field(batch, "labels"), listed = field(batch, "listed");
  const py::tuple shape = shape_of(rows);
  const py::tuple label_shape = labels.is_none() ? py::tuple() : shape_of(labels);
  return {.storage = storage_of(rows),
          .rows = data_of(rows),
          .refs = data_of(refs),
          .row_count = shape[0].cast<int64_t>(),
          .ref_count = (refs.is_none() ? shape : shape_of(refs))[0].cast<int64_t>(),
          .width = shape[1].cast<int64_t>(),
          .labels = data_of<int64_t>(labels),
          .ref_labels = data_of<int64_t>(field(batch, "ref_labels")),
          .label_words = label_shape.size() == 2 ? label_shape[1].cast<int64_t>() : 0,
          .self_indices = data_of<int64_t>(field(batch, "self_indices")),
          .listed = data_of<int64_t>(listed),
          .listed_count = listed.is_none() ? -1 : shape_of(listed)[1].cast<int64_t>(),
          .metric = metric_of(batch),
          .normalize = field<bool>(batch, "normalize")};
}

Batch to_search(py::handle batch) {
  Batch search = to_batch(batch);
  search.beyond = data_of(field(batch, "beyond"));
  return search;
}

Layouts to_layouts(py::handle batch) {
  auto layout = [](py::handle rows) {
    return Layout{storage_of(rows), field(rows, "stride")(0).cast<int64_t>()};
  };
  return {layout(field(batch, "rows")), layout(field(batch, "references"))};
}

Pick to_pick(py::handle pick) {
  return {.farthest = field<bool>(pick, "farthest"),
          .low = field<double>(pick, "low"),
          .high = field<double>(pick, "high"),
          .semihard = field<bool>(pick, "semihard")};
}

TripletRule to_triplet_rule(py::handle rule) {
  return {.mining = by_name<Mining>("rule", field(rule, "mining"),
                                    {{"extremes", Mining::kExtremes},
                                     {"semihard", Mining::kSemihard},
                                     {"band", Mining::kBand}}),
          .margin = field<double>(rule, "margin"),
          .soft = field<bool>(rule, "soft"),
          .swap = field<bool>(rule, "swap"),
          .low = field<double>(rule, "low"),
          .high = field<double>(rule, "high"),
          .positive = to_pick(field(rule, "positive")),
          .negative = to_pick(field(rule, "negative"))};
}

PairRule to_pair_rule(py::handle rule) {
  return {.positive_margin = field<double>(rule, "positive_margin"),
          .margin = field<double>(rule, "margin"),
          .power = field<int>(rule, "power"),
          .weight = field<double>(rule, "weight"),
          .positives_beyond = field<double>(rule, "positives_beyond"),
          .negatives_within = field<double>(rule, "negatives_within")};
}

Rule to_rule(py::handle rule) {
  const bool pairs = by_name<bool>("rule", field(py::type::handle_of(rule), "__name__"),
                                   {{"TripletRule", false}, {"PairRule", true}});
  return pairs ? Rule(to_pair_rule(rule)) : Rule(to_triplet_rule(rule));
}

SoftmaxRule to_softmax_rule(py::handle rule) {
  return {.form = by_name<Form>("form", field(rule, "form"),
                                {{"pairs", Form::kPairs},
                                 {"mean", Form::kMean},
                                 {"joint", Form::kJoint},
                                 {"separate", Form::kSeparate},
                                 {"proxy", Form::kProxy}}),
          .scale = field<double>(rule, "scale"),
          .positive_scale = field<double>(rule, "positive_scale"),
          .positive_offset = field<double>(rule, "positive_offset"),
          .negative_offset = field<double>(rule, "negative_offset"),
          .angular = field<bool>(rule, "angular"),
          .angle = field<double>(rule, "angle"),
          .self_paced = field<bool>(rule, "self_paced"),
          .both_ways = field<bool>(rule, "both_ways"),
          .positive_weight = field<double>(rule, "positive_weight")};
}

LossSums to_hinge_sums(py::handle result) {
  return {.counts = data_of<int64_t>(field(result, "counts")),
          .sums = data_of<double>(field(result, "sums")),
          .costs = data_of(field(result, "costs")),
          .grad = data_of(field(result, "grad")),
          .ref_grad = data_of(field(result, "ref_grad")),
          .grad_norms = data_of(field(result, "grad_norms")),
          .slopes = data_of<double>(field(result, "slopes")),
          .hits = data_of<int64_t>(field(result, "hits"))};
}

// Calls kernel(arguments..., pool) without the interpreter's lock, taking it back now and then for
// Ctrl-C and to report progress.
template <class Kernel, class... Arguments>
bool run(int threads, py::handle progress, Kernel kernel, const Arguments&... arguments) {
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
    kernel(arguments..., ThreadPool{torch_parallel_for, threads, poll});
  } catch (NeedsDouble) {
    return false;
  }
  return true;
}

}  // namespace

PYBIND11_MODULE(metric, module) {
  // Zig gives each module its own C++ library, whose exceptions no other module can recognise.
  pybind11::register_local_exception_translator(pybind11::detail::translate_exception);
  using py::handle;
  module.def("instruction_sets", supported_instruction_sets);
  module.def("use_threads", [](uintptr_t address) {
    torch_parallel_for = reinterpret_cast<ParallelFor>(address);
  });

  module.def("hinge_sums", [](int threads, handle batch, handle rule, handle weights, handle out) {
    return run(threads, Py_None, hinge_sums, to_batch(batch), to_rule(rule), data_of(weights),
               to_hinge_sums(out));
  });

  module.def("softmax_sums",
             [](int threads, handle batch, handle rule, handle weights, handle out) {
               return run(threads, Py_None, softmax_sums, to_batch(batch), to_softmax_rule(rule),
                          data_of(weights), to_hinge_sums(out));
             });

  module.def("extremes", [](int threads, handle batch, handle positive, handle negative,
                            handle picks, handle progress) {
    return run(threads, progress, extremes, to_batch(batch), to_pick(positive), to_pick(negative),
               data_of<int64_t>(picks));
  });

  module.def("list_triplets", [](int threads, handle batch, handle rule, handle allocate,
                                 handle progress) {
    auto make_room = [&](int64_t count) {
      py::gil_scoped_acquire locked;
      return data_of<int64_t>(allocate(count));
    };
    return run(threads, progress, list_triplets, to_batch(batch), to_triplet_rule(rule), make_room);
  });

  module.def("nearest", [](int threads, handle batch, int64_t k, handle found, handle indices,
                           handle progress) {
    return run(threads, progress, nearest, to_search(batch), k, data_of(found),
               data_of<int64_t>(indices));
  });

  module.def("match_ranks", [](int threads, handle batch, handle groups, handle ref_groups,
                               bool whole, handle sums) {
    return run(threads, Py_None, match_ranks, to_batch(batch), data_of<int64_t>(groups),
               data_of<int64_t>(ref_groups), whole, data_of<double>(sums));
  });

  module.def("scan_nearest", [](int threads, handle batch, int64_t k, handle found, handle indices,
                                handle progress) {
    return run(threads, progress, scan_nearest, to_search(batch), to_layouts(batch), k,
               data_of<double>(found), data_of<int64_t>(indices));
  });

  module.def("scan_match_ranks", [](int threads, handle batch, handle groups, handle ref_groups,
                                    handle sums) {
    return run(threads, Py_None, scan_match_ranks, to_batch(batch), to_layouts(batch),
               data_of<int64_t>(groups), data_of<int64_t>(ref_groups), data_of<double>(sums));
  });

  module.def("distances", [](int threads, handle batch, handle matrix) {
    return run(threads, Py_None, distances, to_batch(batch), data_of(matrix));
  });

  module.def("distances_gradient", [](int threads, handle batch, handle matrix, handle weights,
                                      handle grad, handle ref_grad) {
    return run(threads, Py_None, distances_gradient, to_batch(batch), data_of(matrix),
               data_of(weights), data_of(grad), data_of(ref_grad));
  });
}
