// Every call of the CUDA runtime goes through BS_CHECKED.
#pragma once

#include <cuda_runtime.h>

#include "core/error.h"

#define BS_CHECKED(call) ::blocksparse::cuda::check((call), #call)

namespace blocksparse::cuda {

inline void check(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next, innocent call would report it again
  const bool is_absent = code == cudaErrorNoDevice || code == cudaErrorInsufficientDriver ||
                         code == cudaErrorStubLibrary || code == cudaErrorNoKernelImageForDevice;
  const bs_status status = is_absent                           ? BS_UNAVAILABLE
                           : code == cudaErrorMemoryAllocation ? BS_OUT_OF_MEMORY
                                                               : BS_INTERNAL;
  fail(status, call, " failed: ", cudaGetErrorString(code), " (built with CUDA ", CUDART_VERSION / 1000, ")");
}

}  // namespace blocksparse::cuda
