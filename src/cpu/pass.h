// All that a call on the CPU needs besides its tensors, worked out once for each batch size and thread count.
#pragma once

#include <atomic>
#include <memory>
#include <numeric>
#include <string>
#include <thread>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse::cpu {

constexpr int64_t kCacheLine = 64;

class Pass {
 public:
  // For a batch that is not empty.
  static std::shared_ptr<const Pass> of(const bs_plan& plan, const Problem& call, int32_t threads);
  virtual ~Pass() = default;

  virtual size_t scratch_bytes() const = 0;
  virtual void run(const Tensors& tensors, const bs_threads* threads) const = 0;
  virtual std::string explain() const = 0;
};

// Scratch that is cut into sections of whole cache lines.
class Sections {
 public:
  Sections(std::initializer_list<int64_t> sizes = {}) {
    for (int64_t size : sizes) starts_.push_back(bytes() + round_up(size, kCacheLine));
  }

  int64_t start(int section) const { return starts_[section]; }
  int64_t bytes() const { return starts_.back(); }

 private:
  std::vector<int64_t> starts_{0};
};

inline std::vector<int32_t> count_to(int64_t end) {
  std::vector<int32_t> numbers(end);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Where part `index` starts when `count` things are cut into `parts` nearly equal ones.
inline int64_t part_start(int64_t count, int64_t parts, int64_t index) {
  return count / parts * index + std::min(index, count % parts);
}

// Counters that are zero, at the first cache line within the scratch.
inline std::atomic<int32_t>* make_counters(void* scratch, int64_t count) {
  char* start = static_cast<char*>(scratch) + (kCacheLine - reinterpret_cast<uintptr_t>(scratch) % kCacheLine);
  auto* counters = reinterpret_cast<std::atomic<int32_t>*>(start);
  for (int64_t index = 0; index < count; ++index) new (counters + index) std::atomic<int32_t>(0);
  return counters;
}

// The first task to come does the work, and then finds its result in its cache. The others wait for it.
template <typename Work>
void do_once(std::atomic<int32_t>& counter, Work work) {
  enum { kNotBegun, kBegun, kDone };
  int32_t seen = counter.load(std::memory_order_acquire);
  if (seen == kNotBegun && counter.compare_exchange_strong(seen, kBegun)) {
    work();
    counter.store(kDone, std::memory_order_release);
  }
  while (counter.load(std::memory_order_acquire) != kDone) std::this_thread::yield();
}

}  // namespace blocksparse::cpu
