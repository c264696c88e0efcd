// Functions of the driver, for what the runtime cannot do. The runtime finds them, so nothing links to libcuda.
#pragma once

#include <cuda.h>

#include "gpu/cuda/common/checked.cuh"

// Calls the function as CUDA 12.0 declared it.
#define BS_DRIVER(function, ...)                                                                   \
  do {                                                                                             \
    static void* const found = ::blocksparse::cuda::find_in_driver(#function);                     \
    if (const CUresult result = reinterpret_cast<decltype(&function)>(found)(__VA_ARGS__))         \
      ::blocksparse::fail(BS_INTERNAL, #function " failed with error ", static_cast<int>(result)); \
  } while (false)

namespace blocksparse::cuda {

inline void* find_in_driver(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult status;
#if CUDART_VERSION >= 12050
  BS_CHECKED(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &status));
#else
  BS_CHECKED(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &status));
#endif
  if (status != cudaDriverEntryPointSuccess) fail(BS_UNAVAILABLE, "the driver has no ", name);
  return function;
}

}  // namespace blocksparse::cuda
