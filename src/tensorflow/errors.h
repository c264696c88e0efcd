// Failures as absl::Status, which TensorFlow's kernels, its shape functions and XLA all take.
#pragma once

#include <atomic>

#include "absl/log/log.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "blocksparse_cuda.h"

namespace blocksparse {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline absl::Status FromCore(bs_status status) {
  switch (status) {
    case BS_OK:
      return absl::OkStatus();
    case BS_INVALID_ARGUMENT:
      return absl::InvalidArgumentError(bs_last_error());
    case BS_OUT_OF_MEMORY:
      return absl::ResourceExhaustedError(bs_last_error());
    case BS_UNAVAILABLE:  // TensorFlow keeps its own "unavailable" for a lost worker, and retries it
      return absl::FailedPreconditionError(bs_last_error());
    default:
      return absl::InternalError(bs_last_error());
  }
}

// The core warns of a fallback once for each plan, and a model has one for each layer, pass and image size.
inline void WarnOnce(bs_warning kind, const char* message) {
  static std::atomic<bool> has_warned_of_fallback{false};
  if (kind != BS_FALLBACK || !has_warned_of_fallback.exchange(true)) LOG(WARNING) << message;
}

}  // namespace blocksparse
