// A call as a back end sees it, once the core has checked it.
#pragma once

#include "blocksparse.h"
#include "core/cache.h"

namespace blocksparse {

// With the plan, all that the choice of an algorithm depends on.
struct Problem {
  int32_t pass, dtype, layout;
  int64_t batch;
  bool needs_plain_sums;  // of products, with no transform
};

// Dense tensors, named as in blocksparse_call.h.
struct Tensors {
  const void* source;
  const void* operand;
  void* result;
  bs_epilogue epilogue;
  void* scratch;  // any alignment and contents
  size_t scratch_bytes;
  // Where a back end keeps what it makes of the filter, for later calls with the same weights. Null if they may change.
  const Cache* prepared;
  // A GPU kernel that gives up waiting at a barrier sets this and ends. If it is null the kernel traps instead.
  int32_t* stall_flag = nullptr;
};

inline bool has_epilogue(const Tensors& tensors) {
  const bs_epilogue& epilogue = tensors.epilogue;
  return epilogue.scale || epilogue.bias || epilogue.residual || epilogue.activation != BS_LINEAR;
}

inline bool is_aligned(const void* tensor) { return reinterpret_cast<uintptr_t>(tensor) % 16 == 0; }

inline bool has_aligned_images(const Problem& problem, const Tensors& tensors) {
  const void* other_image = problem.pass == BS_UPDAT ? tensors.operand : tensors.result;
  return is_aligned(tensors.source) && is_aligned(other_image) && is_aligned(tensors.epilogue.residual);
}

}  // namespace blocksparse
