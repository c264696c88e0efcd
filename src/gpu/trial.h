// A rehearsal of a call on random tensors of its own. Contenders are checked and timed there, never on the caller's.
#pragma once

#include <vector>

#include "gpu/contender.h"
#include "gpu/cuda/common/candidate.h"
#include "gpu/cuda/common/comparison.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::gpu {

class Trial {
 public:
  // Takes from `like` which parts the epilogue has, which tensors are not aligned and whether the weights are prepared.
  // Runs the plain kernel for the result that all others are held to. Throws BS_OUT_OF_MEMORY if there is no room.
  Trial(const cuda::Request& request, const Tensors& like, const bs_cuda_context& context, const Contender& plain);

  // Runs the contender from a poisoned result and scratch, and says what it did wrong, or nothing.
  std::string check(const Contender& contender);
  // Of one run, for the contender that was checked last.
  float milliseconds(const Contender& contender, int runs);
  // What is wrong with the result of the last run, or nothing.
  std::string inspect() const;

 private:
  // Memory between two red zones, which are poisoned with it and must stay so.
  struct Guarded {
    static constexpr int64_t kZoneBytes = 4096;
    char* start = nullptr;
    int64_t bytes = 0;
  };

  cuda::DeviceMemory allocate(int64_t bytes) const;
  char* make_tensor(int32_t dtype, int64_t count, const void* like);
  const void* make_random(int32_t dtype, int64_t count, const void* like);
  void provide_scratch(size_t bytes);
  void poison(const Guarded& memory) const;
  bool has_intact_zones(const Guarded& memory) const;
  std::string describe_element(int64_t index) const;

  const cuda::Request request_;
  const bs_cuda_context& context_;
  const cuda::Queue queue_;
  std::vector<cuda::DeviceMemory> memory_;
  cuda::DeviceMemory scratch_memory_;
  size_t scratch_capacity_ = 0;
  Guarded result_, scratch_;
  std::unique_ptr<const Cache> prepared_;
  Tensors tensors_;
  cuda::Comparison comparison_{};
};

}  // namespace blocksparse::gpu
