// Routes each primitive to its kernels. This file is compiled once per instruction set.
#include "api.h"

#include "matrix.h"
#include "matrix_gradient.h"
#include "thin_matrix.h"

namespace fastmine {

void distances(const Batch& batch, void* matrix, const ThreadPool& pool) {
  with_type(batch, [&]<class T>(T) {
    prefer_large_pages(matrix, batch.row_count * batch.ref_count * sizeof(T));
    if (is_thin(batch)) {
      ThinMatrix<T>(batch, pool).write(static_cast<T*>(matrix), batch.ref_count);
    } else {
      const Points<T> points(batch, pool);
      write_matrix(DistanceRows<T>(points), static_cast<T*>(matrix), batch.ref_count);
    }
  });
}

void distances_gradient(const Batch& batch, const void* matrix, const void* weights, void* grad,
                        void* ref_grad, const ThreadPool& pool) {
  Batch turned = batch;
  std::swap(turned.rows, turned.refs), std::swap(turned.row_count, turned.ref_count);
  auto pass = [&](bool transposed, void* for_rows, void* for_refs) {
    if (transposed) std::swap(for_rows, for_refs);
    with_points(transposed ? turned : batch, pool, [&]<class T>(const Points<T>& points) {
      write_matrix_gradient(
          DistanceRows<T>(points, Keep::kRows),
          {static_cast<const T*>(matrix), static_cast<const T*>(weights), transposed},
          {static_cast<T*>(for_rows), static_cast<T*>(for_refs), nullptr});
    });
  };
  // The longer side is cut into blocks, unless that gives too few stripes for the threads.
  const auto [shorter, longer] = std::minmax(batch.row_count, batch.ref_count);
  if (stripe_count(longer, shorter, batch.width) >= 4 && (ref_grad || 2 * shorter <= longer)) {
    return pass(batch.row_count < longer, grad, ref_grad);
  }
  pass(false, grad, nullptr);
  if (ref_grad) pass(true, nullptr, ref_grad);
}

}  // namespace fastmine
