// The distance matrix and its gradient; fastmine/backends/protocol.py gives the meanings.
#pragma once

#include "cpu/core/batch.h"

namespace fastmine {

void distances(const Batch&, void* matrix, const ThreadPool&);
void distances_gradient(const Batch&, const void* matrix, const void* weights, void* grad,
                        void* ref_grad, const ThreadPool&);

}  // namespace fastmine
