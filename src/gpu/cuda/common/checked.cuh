// Every call of the CUDA runtime goes through BS_CHECKED.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "core/error.h"

#define BS_CHECKED(call) ::blocksparse::cuda::check((call), #call)

namespace blocksparse::cuda {

// The default build is for the GPUs of the machine that made it, so this is the common error with a copied wheel.
[[noreturn]] inline void fail_without_code() {
  int device = 0, major = 0, minor = 0;
  const bool is_known = cudaGetDevice(&device) == cudaSuccess &&
                        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess &&
                        cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device) == cudaSuccess;
  const int architecture = 10 * major + minor;
  if (is_known && architecture < 75)
    fail(BS_UNAVAILABLE, "the GPU is sm_", architecture, ", but the kernels need sm_75");
  fail(BS_UNAVAILABLE, "this build has no code for the GPU", is_known ? ", sm_" + std::to_string(architecture) : "",
       ", only for " BS_CUDA_ARCHITECTURES
       "; build blocksparse again on this machine, or anywhere with CUDA_ARCHS=all");
}

inline void check(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next, innocent call would report it again
  if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction) fail_without_code();
  if (code == cudaErrorUnsupportedPtxVersion) {
    fail(BS_UNAVAILABLE, "this build has only PTX for the GPU, from CUDA ", CUDART_VERSION / 1000, ".",
         CUDART_VERSION % 1000 / 10,
         ", which the driver is too old to compile; update the driver, or build blocksparse again on this machine");
  }
  if (code == cudaErrorSystemDriverMismatch) {
    fail(BS_UNAVAILABLE,
         "the NVIDIA driver's library does not match its kernel module; reboot if the driver was just updated, or in a "
         "container remove the cuda-compat package");
  }
  const bool is_absent =
      code == cudaErrorNoDevice || code == cudaErrorInsufficientDriver || code == cudaErrorStubLibrary;
  const bs_status status = is_absent                           ? BS_UNAVAILABLE
                           : code == cudaErrorMemoryAllocation ? BS_OUT_OF_MEMORY
                                                               : BS_INTERNAL;
  fail(status, call, " failed: ", cudaGetErrorString(code), " (built with CUDA ", CUDART_VERSION / 1000, ")");
}

}  // namespace blocksparse::cuda
