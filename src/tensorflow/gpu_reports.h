// What a user is told when a pass on a GPU fails or falls back, with or without XLA.
#ifndef BLOCKSPARSE_TENSORFLOW_GPU_REPORTS_H_
#define BLOCKSPARSE_TENSORFLOW_GPU_REPORTS_H_

#include <mutex>

#include "absl/log/log.h"
#include "blocksparse_cuda.h"
#include "errors.h"

namespace blocksparse {

// Once in the process: the core warns once for each plan, and a model has one for each layer, pass and image size.
inline void LogFallback() {
  static std::once_flag logged;
  if (const char* warning = bs_cudnn_last_report()->warning) std::call_once(logged, [&] { LOG(WARNING) << warning; });
}

// TensorFlow may run on a GPU that our runtime cannot use: its driver may be too old, or its architecture not built.
inline absl::Status WithRemedy(bs_status status) {
  const absl::Status failure = FromCore(status);
  bs_cuda_device unused;
  if (status != BS_UNAVAILABLE || bs_cuda_describe_device(BS_CURRENT_DEVICE, &unused) == BS_OK) return failure;
  return absl::FailedPreconditionError(absl::StrCat(
      "blocksparse cannot use this GPU: ", failure.message(), ". It holds code for ", bs_cuda_architectures(),
      ". Update the driver, or rebuild blocksparse for this GPU with an nvcc no newer than the CUDA version that "
      "nvidia-smi shows, or run the layer under tf.device(\"CPU\")"));
}

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_GPU_REPORTS_H_
