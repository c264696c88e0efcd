// Hands tasks to the caller's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "blocksparse.h"

namespace blocksparse::cpu {

constexpr int32_t kMostThreads = 1024;

// Whether tasks can be handed to them.
void check_threads(const bs_threads& threads);

// How many of them are worth waking for one sweep over this much memory.
int workers_for_bytes(const bs_threads& threads, int64_t bytes);

// Calls body(worker, task) for every task, on up to `workers` threads. Each starts on its own run of neighbouring
// tasks, the caller on the first, so one layer's results are often in the cache of the core that reads them in the
// next. The body must not throw. It may wait for work that another task has begun, since that task is on a running
// thread.
void run_tasks(const bs_threads* threads, int workers, int64_t tasks, const std::function<void(int, int64_t)>& body);

using Counter = std::atomic<int32_t>;

// The first task to come to a counter of zero does the work, and finds the result in its cache. The others wait for it.
template <typename Work>
void do_once(Counter& counter, Work work) {
  enum { kNotBegun, kBegun, kDone };
  int32_t seen = counter.load(std::memory_order_acquire);
  if (seen == kNotBegun && counter.compare_exchange_strong(seen, kBegun)) {
    work();
    counter.store(kDone, std::memory_order_release);
  }
  while (counter.load(std::memory_order_acquire) != kDone) std::this_thread::yield();
}

}  // namespace blocksparse::cpu
