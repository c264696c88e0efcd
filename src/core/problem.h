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
};

}  // namespace blocksparse
