// Aligned scratch arrays.
//
// Fresh pages cost as much as the arithmetic done on them, so each thread keeps the blocks that it
// frees, up to a limit, for its next call.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

namespace fastmine {

// For memory that is about to be filled: large pages take a fraction of the time to fault in.
inline void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kPage - 1) & -kPage,
                  end = (uintptr_t(data) + bytes) & -kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

class BlockCache {
 public:
  struct Block {
    void* data = nullptr;
    size_t bytes = 0;
  };

  static BlockCache& of_this_thread() {
    static thread_local BlockCache cache;
    return cache;
  }

  // The smallest kept block that fits without wasting half, or else a new one.
  Block take(size_t bytes) {
    if (bytes <= kSmall && small_count_) return {small_[--small_count_], kSmall};
    if (kLimit) bytes = std::max(bytes, kSmall);
    int best = -1;
    for (int i = 0; i < count_; ++i) {
      const bool fits = kept_[i].bytes >= bytes && kept_[i].bytes / 2 <= bytes;
      if (fits && (best < 0 || kept_[i].bytes < kept_[best].bytes)) best = i;
    }
    return best < 0 ? allocate(bytes) : remove(best);
  }

  void give(Block block) {
    if (kLimit && block.bytes == kSmall && small_count_ < kSlots) {
      small_[small_count_++] = block.data;
      return;
    }
    if (block.bytes <= kSmall || block.bytes > kLimit) return release(block);
    while (count_ == kSlots || bytes_ + block.bytes > kLimit) release(remove(0));
    kept_[count_++] = block;
    bytes_ += block.bytes;
  }

  ~BlockCache() {
    while (count_) release(remove(0));
    while (small_count_) release({small_[--small_count_], kSmall});
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kLimit = 0;  // a reused block would hide overruns
#else
  static constexpr size_t kLimit = 48 << 20;
#endif
  // Small requests all get this size, which is no multiple of a page, for the cache's sake.
  static constexpr size_t kSmall = 4096 + 320;
  static constexpr int kSlots = 48;
  static constexpr std::align_val_t kAlignment{64};

  static Block allocate(size_t bytes) {
    void* data = ::operator new(bytes, kAlignment);
    prefer_large_pages(data, bytes);
    return {data, bytes};
  }

  static void release(Block block) { ::operator delete(block.data, kAlignment); }

  Block remove(int i) {
    const Block block = kept_[i];
    std::move(kept_ + i + 1, kept_ + count_--, kept_ + i);
    bytes_ -= block.bytes;
    return block;
  }

  Block kept_[kSlots];  // oldest first
  void* small_[kSlots];
  int count_ = 0, small_count_ = 0;
  size_t bytes_ = 0;
};

// An array of plain values, uninitialised unless a fill is given.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) : block_(BlockCache::of_this_thread().take(size * sizeof(T))) {}
  Buffer(int64_t size, T fill) : Buffer(size) { std::fill_n(data(), size, fill); }
  Buffer(Buffer&& other) noexcept : block_(std::exchange(other.block_, {})) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Buffer() {
    if (block_.data) BlockCache::of_this_thread().give(block_);
  }

  T* data() const { return static_cast<T*>(block_.data); }
  operator T*() const { return data(); }

 private:
  BlockCache::Block block_;
};

}  // namespace fastmine
