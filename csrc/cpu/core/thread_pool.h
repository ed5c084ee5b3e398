// Runs tasks on torch's own threads.
//
// Tasks are handed out in no fixed order. Results stay the same for any number of threads as long
// as what a task computes depends on its number alone.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <exception>
#include <functional>
#include <stdexcept>
#include <thread>
#include <utility>

namespace fastmine {

// The signature of torch_parallel_for, in torch/csrc/stable/c/shim.h.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);

struct ThreadPool {
  ParallelFor parallel_for = nullptr;
  int size = 1;
  // Told the share done between tasks, on the calling thread only. It stops the work by throwing.
  std::function<void(double)> poll;

  // The same pool, or one thread if `work` (in multiply-adds) would not repay waking the rest.
  ThreadPool sized_for(double work) const { return {parallel_for, work < 3e5 ? 1 : size, poll}; }

  // Calls body(task, worker) for each task; worker < size names the scratch space it may use.
  // The tasks make up the share of the whole job that lies between `from` and `to`.
  template <class Body>
  void run(int64_t tasks, Body body, double from = 0, double to = 0) const {
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
    const auto caller = std::this_thread::get_id();
    auto work = [&](int worker) {
      Worker state{failed,
                   to > 0 && poll && std::this_thread::get_id() == caller ? &poll : nullptr};
      Worker* const outer = std::exchange(current_worker(), &state);
      try {
        for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
          state.share = from + (to - from) * task / tasks;
          state.stop_if_asked();
          body(task, worker);
        }
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      current_worker() = outer;
    };
    const int64_t workers = std::min<int64_t>(size, tasks);
    if (workers <= 1) {
      work(0);
    } else {
      // Flushing subnormals is set per thread, and all must round as the caller does.
      std::fenv_t callers;
      std::fegetenv(&callers);
      auto work_like_caller = [&](int worker) {
        std::fenv_t own;
        std::fegetenv(&own), std::fesetenv(&callers);
        work(worker);
        std::fesetenv(&own);
      };
      auto enter = [](int64_t first, int64_t, void* context) {
        (*static_cast<decltype(work_like_caller)*>(context))(static_cast<int>(first));
      };
      if (parallel_for(0, workers, 1, enter, &work_like_caller)) {
        throw std::runtime_error("torch could not start its threads");
      }
    }
    if (error) std::rethrow_exception(error);
  }

  // Calls body(begin, end, worker) on consecutive ranges of `step` items.
  template <class Body>
  void run_ranges(int64_t items, int64_t step, Body body, double from = 0, double to = 0) const {
    auto range = [&](int64_t task, int worker) {
      body(task * step, std::min(items, (task + 1) * step), worker);
    };
    run((items + step - 1) / step, range, from, to);
  }

  // A long task calls this now and then, so that it can be stopped part of the way through.
  static void stop_if_asked() { current_worker()->stop_if_asked(); }

 private:
  // One thread's part in one run.
  struct Worker {
    const std::atomic<bool>& failed;
    const std::function<void(double)>* poll;
    double share = 0;

    void stop_if_asked() const {
      if (failed.load(std::memory_order_relaxed)) throw std::runtime_error("another task failed");
      if (poll) (*poll)(share);
    }
  };

  static Worker*& current_worker() {
    static thread_local Worker* state = nullptr;
    return state;
  }
};

}  // namespace fastmine
