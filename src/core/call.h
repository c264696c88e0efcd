// A caller's bs_call, checked and reduced to what a back end needs.
#pragma once

#include "core/convolution.h"

namespace blocksparse {

// A copy in which the fields that the caller's struct lacks are zero.
bs_call read_call(const bs_call* call);

struct CheckedCall {
  // Checks all but the addresses. Every size must be known.
  CheckedCall(const bs_convolution* convolution, const bs_call* given);

  void check_addresses() const;
  // Of the filter and the vectors alone.
  void check_weight_addresses() const;

  bs_call call;
  std::shared_ptr<const bs_plan> plan;
  Problem problem;
};

// For a tensor of a checked call.
int64_t bytes_of(const bs_tensor& tensor);

}  // namespace blocksparse
