// Fetches blocks of memory a row at a time, between the steps of other work.
//
// Asked for all at once, the lines would fill the processor's queue of misses and stall it.
#pragma once

#include <array>

#include "simd.h"

namespace fastmine {

template <class T>
class Prefetcher {
 public:
  struct Block {
    const T* first;
    int64_t stride, rows, length;
  };

  explicit Prefetcher(const std::array<Block, 3>& blocks = {}) : blocks_(blocks) {
    for (const Block& block : blocks) rows_ = std::max(rows_, block.rows);
  }
  ~Prefetcher() {
    while (row_ < rows_) step();
  }

  FASTMINE_INLINE void step() {
    if (row_ >= rows_) return;
    FASTMINE_UNROLL for (const Block& block : blocks_) {
      if (row_ < block.rows) prefetch_all(block.first + row_ * block.stride, block.length);
    }
    ++row_;
  }

 private:
  const std::array<Block, 3> blocks_;
  int64_t row_ = 0, rows_ = 0;
};

}  // namespace fastmine
