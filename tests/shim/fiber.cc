#include "shim/fiber.h"

#include "shim/asan.h"

// Pushes the registers that a call preserves, swaps stacks, and pops them.
extern "C" void shim_swap_stacks(void** old_top, void* new_top);

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
  .globl shim_swap_stacks
  .hidden shim_swap_stacks
shim_swap_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .macro each_pair op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .globl shim_swap_stacks
  .hidden shim_swap_stacks
shim_swap_stacks:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "the shim runs on x86-64 and 64-bit Arm"
#endif

namespace shim {
namespace {

constexpr size_t kStackBytes = 256 << 10;

Fiber *leaving, *arriving;

}  // namespace

Fiber::Fiber(void (*entry)()) : stack_(std::in_place, kStackBytes, 16), entry_(entry) {
  bottom_ = stack_->start();
  bytes_ = kStackBytes;
  static size_t made = 0;  // staggers the stacks, which would otherwise compete for the same cache sets
  void** frame = reinterpret_cast<void**>(stack_->start() + kStackBytes - made++ % 32 * 384) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(&begin);
  top_ = frame;
}

Fiber::~Fiber() {
  if (stack_ && __asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_->start(), kStackBytes);
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  arriving = &next;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.bytes_);
  shim_swap_stacks(&top_, next.top_);
  arrive();
}

void Fiber::begin() {
  arriving->arrive();
  arriving->entry_();
}

void Fiber::arrive() {
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack_, &leaving->bottom_, &leaving->bytes_);
}

}  // namespace shim
