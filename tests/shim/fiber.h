// Stacks to switch between. swapcontext would make a system call at every switch.
#pragma once

#include <optional>

#include "shim/mapping.h"

namespace shim {

class Fiber {
 public:
  Fiber() = default;                // stands for whichever stack switches away from it
  explicit Fiber(void (*entry)());  // which never returns
  ~Fiber();

  // Called on this fiber. Returns when another switches back.
  void switch_to(Fiber& next);

 private:
  static void begin();
  void arrive();

  std::optional<Mapping> stack_;
  void (*entry_)() = nullptr;
  void *top_ = nullptr, *fake_stack_ = nullptr;
  const void* bottom_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace shim
