// All that needs a real GPU. The tests replace this one file to run the kernels on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/api.h"

namespace fastmine::cuda {

// The block's shared memory. A block uses one type.
template <class T>
__device__ T& shared_memory() {
  __shared__ T memory;
  return memory;
}

// sums += A·Bᵀ on tensor cores, for A of 16×16 and B of 8×16 float16, two to a word. Lane 4r + c
// holds columns 2c and 2c + 1 of rows r and r + 8 of A (words 0 and 1) and of the sums (0, 1 and
// 2, 3), and of row r of B (b0). A's words 2 and 3, and b1, lie eight columns further on.
__device__ inline void multiply_tiles(float (&sums)[4], Halves a, unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1));
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline void check_driver() {
  int devices;
  check(cudaGetDeviceCount(&devices));
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int blocks, int threads, Queue queue, Arguments arguments) {
  // This module has its own copy of the runtime, which a new thread finds set to device 0.
  int current;
  check(cudaGetDevice(&current));
  if (current != queue.device) check(cudaSetDevice(queue.device));
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(queue.stream)>>>(arguments);
  check(cudaGetLastError());
}

}  // namespace fastmine::cuda
