#include "onnxruntime/threads.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace blocksparse::ort {
namespace {

using Clock = std::chrono::steady_clock;

// Enough for a sleeping thread to wake. Those of a running session spin, and come within microseconds.
constexpr std::chrono::microseconds kRollCallTime{100};

int32_t processors() {
  static const int32_t count = [] {
    cpu_set_t allowed;
    const bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    // The runtime pins its threads, and a program may pin the calling one to a single processor.
    return is_known && CPU_COUNT(&allowed) > 1 ? CPU_COUNT(&allowed) : int32_t(std::thread::hardware_concurrency());
  }();
  return std::max(count, 1);
}

// Each thread that comes in time holds on to its turn until the end, so that none is counted twice.
int32_t call_roll(const OrtKernelContext* context) {
  struct Roll {
    const Clock::time_point end = Clock::now() + kRollCallTime;
    std::atomic<int32_t> present{0};
  } roll;
  const auto answer = [](void* argument, size_t) {
    Roll& own = *static_cast<Roll*>(argument);
    if (Clock::now() >= own.end) return;
    ++own.present;
    while (own.present < processors() && Clock::now() < own.end) std::this_thread::yield();
  };
  check(api.KernelContext_ParallelFor(context, answer, processors(), 0, &roll));
  return roll.present;
}

thread_local const OrtKernelContext* lender;

void fork_join(void (*task)(void*), void* argument, unsigned count, unsigned) {
  std::pair job(task, argument);
  const auto run = [](void* own, size_t) {
    const auto [function, data] = *static_cast<decltype(job)*>(own);
    function(data);
  };
  check(api.KernelContext_ParallelFor(lender, run, count, 0, &job));
}

}  // namespace

int32_t ThreadCount::of(const OrtKernelContext* context) {
  // Work that is cut for two threads costs a lone one next to nothing.
  const int32_t least = std::min(processors(), 2);
  int32_t most = most_;
  if (std::max(most, least) == processors()) return processors();
  const uint64_t run = runs_++;
  const bool is_power_of_four = (run & (run - 1)) == 0 && run % 3 == 1;
  if (most == 0 || is_power_of_four) {
    const int32_t present = std::max(call_roll(context), least);
    while (most < present && !most_.compare_exchange_weak(most, present)) continue;
  }
  return most_;
}

bs_threads borrow_threads(const OrtKernelContext* context, int32_t count) {
  lender = context;
  return {count, nullptr, nullptr, fork_join};
}

}  // namespace blocksparse::ort
