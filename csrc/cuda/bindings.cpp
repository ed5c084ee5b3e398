// fastmine._native.cuda. Its arguments are those of fastmine/backends/protocol.py, then the tensors
// to fill, then the device's index and the stream.
#include "common/python_fields.h"
#include "cuda/api.h"

namespace fastmine::cuda {
namespace {

using Address = uintptr_t;

// Lays the arrays out from `next` on, and leaves `next` at their end.
Workspace lay_out(int rows, int columns, Address& next) {
  constexpr size_t kAlignment = 256;
  return Workspace(rows, columns, [&](size_t bytes) {
    const Address start = next;
    next += divide_up(bytes, kAlignment) * kAlignment;
    return reinterpret_cast<void*>(start);
  });
}

size_t workspace_bytes(int rows, int columns) {
  Address end = 0;
  lay_out(rows, columns, end);
  return end;
}

Workspace read_workspace(py::handle batch, py::handle memory) {
  const py::tuple shape = shape_of(field(batch, "rows"));
  auto start = reinterpret_cast<Address>(data_of(memory));
  return lay_out(shape[0].cast<int>(), shape[1].cast<int>(), start);
}

Batch read_batch(py::handle batch) {
  const py::object rows = field(batch, "rows");
  return {.rows = data_of(rows),
          .storage = storage_of(rows),
          .labels = data_of<int64_t>(field(batch, "labels")),
          .normalize = field<bool>(batch, "normalize")};
}

Queue queue_of(int device, Address stream) { return {device, reinterpret_cast<void*>(stream)}; }

void run_hinge_sums(py::handle batch, py::handle rule, py::handle request, py::handle result,
                    py::handle workspace, int device, Address stream) {
  void* const mean = data_of(field(result, "loss"));
  const Loss loss = {.metric = metric_of(batch),
                     .margin = field<double>(rule, "margin"),
                     .soft = field<bool>(rule, "soft"),
                     .anchor_weights = data_of(field(request, "anchor_weights")),
                     .counts = data_of<int64_t>(field(result, "counts")),
                     .sums = data_of<double>(field(result, "sums")),
                     .costs = data_of(field(result, "costs")),
                     .grad = data_of(field(result, "grad")),
                     .grad_norms = data_of(field(result, "grad_norms")),
                     .mean = mean,
                     .mean_over = mean ? CountEntry(field<int>(request, "mean_over")) : kMined};
  batch_hard_loss(read_batch(batch), loss, read_workspace(batch, workspace),
                  queue_of(device, stream));
}

void run_extremes(py::handle batch, py::handle picks, py::handle workspace, int device,
                  Address stream) {
  hardest_pairs(read_batch(batch), data_of<int64_t>(picks), read_workspace(batch, workspace),
                queue_of(device, stream));
}

void run_classifier_scores(py::handle logits, py::handle targets, py::handle scores, int device,
                           Address stream) {
  const py::tuple shape = shape_of(logits);
  classifier_scores({.values = data_of(logits),
                     .storage = storage_of(logits),
                     .targets = data_of<int64_t>(targets),
                     .rows = shape[0].cast<int64_t>(),
                     .classes = shape[1].cast<int64_t>()},
                    data_of(scores), queue_of(device, stream));
}

}  // namespace

PYBIND11_MODULE(cuda, module) {
  module.def("require_device", require_device);
  module.def("workspace_bytes", workspace_bytes);
  module.def("hinge_sums", run_hinge_sums);
  module.def("extremes", run_extremes);
  module.def("classifier_scores", run_classifier_scores);
}

}  // namespace fastmine::cuda
