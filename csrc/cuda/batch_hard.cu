// The batch-hard loss, its gradient and the gradient's row norms, in four launches.
#include "cuda/finish.cuh"
#include "cuda/pick.cuh"
#include "cuda/prepare.cuh"
#include "cuda/scan.cuh"

namespace fastmine::cuda {
namespace {

void bound_scores(const Batch& batch, const Workspace& space, Queue queue) {
  with_type(batch.storage, [&](auto element) {
    launch(prepare_rows<decltype(element)>, space.padded_rows / kWarps, kThreads, queue,
           PrepareArguments{batch, space});
  });
  launch(scan_bounds, scan_blocks(space), kThreads, queue, ScanArguments{batch.labels, space});
}

}  // namespace

void require_driver() { check_driver(); }

void batch_hard_loss(const Batch& batch, const Loss& loss, const Workspace& space, Queue queue) {
  const bool float64 = batch.storage == Storage::kFloat64;
  bound_scores(batch, space, queue);
  launch(pick_hardest, pick_blocks(space) + space.spread_blocks, kThreads, queue,
         PickArguments{batch.labels, space, loss, float64, nullptr});
  launch(float64 ? finish_loss<double> : finish_loss<float>,
         1 + (loss.grad ? divide_up(space.rows, kWarps) : 0), kThreads, queue,
         FinishArguments{space, loss, batch.normalize});
}

void hardest_pairs(const Batch& batch, int64_t* picks, const Workspace& space, Queue queue) {
  bound_scores(batch, space, queue);
  launch(pick_hardest, pick_blocks(space), kThreads, queue,
         PickArguments{batch.labels, space, Loss{}, false, picks});
}

}  // namespace fastmine::cuda
