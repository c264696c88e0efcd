// A call's weights in the form that back ends take: the filter in the images' dtype, and one scale and one bias.
#pragma once

#include "core/backend.h"
#include "core/call.h"

struct bs_prepared {
  bs_prepared() { ++count; }
  ~bs_prepared() { --count; }

  static inline std::atomic<int64_t> count{0};
  blocksparse::Cache cache;
  blocksparse::Cache findings;  // what a back end has seen in the weights, which does not count as packing them
};

namespace blocksparse {

// Most calls have that form already. For the others it is made once if the weights are prepared, and else in scratch.
class Weights {
 public:
  // What the constructor may take from the start of the call's scratch.
  static size_t scratch_bytes(const CheckedCall& checked);

  Weights(const CheckedCall& checked, const Backend& backend);

  const void* operand() const { return operand_; }
  const bs_epilogue& epilogue() const { return epilogue_; }

 private:
  const void* operand_;
  bs_epilogue epilogue_;
  Backend::Memory memory_;
};

// As bs_hash_weights.
uint64_t hash_weights(const CheckedCall& checked);

}  // namespace blocksparse
