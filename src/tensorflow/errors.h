// Failures as absl::Status, which TensorFlow's kernels, its shape functions and XLA all take.
#ifndef BLOCKSPARSE_TENSORFLOW_ERRORS_H_
#define BLOCKSPARSE_TENSORFLOW_ERRORS_H_

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "blocksparse.h"

// TensorFlow has these too, in headers that take many times longer to compile than the files that need them.
#define BS_RETURN_IF_ERROR(expression)                                      \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

#define BS_DEFINE_OR_RETURN(name, expression)     \
  auto name##_or = (expression);                  \
  if (!name##_or.ok()) return name##_or.status(); \
  auto& name = *name##_or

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

}  // namespace blocksparse

#endif  // BLOCKSPARSE_TENSORFLOW_ERRORS_H_
