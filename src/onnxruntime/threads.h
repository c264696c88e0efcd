// The session's threads, as the core takes them.
#pragma once

#include <atomic>

#include "onnxruntime/runtime.h"

namespace blocksparse::ort {

// The runtime lends its threads but does not say how many there are, and the core cuts its work to suit their number.
// So a node counts those that come to a roll call. A busy thread misses it, so it is repeated, ever more rarely, and
// the highest count stands. A wrong count costs some speed, and changes no result.
class ThreadCount {
 public:
  int32_t of(const OrtKernelContext* context);

 private:
  std::atomic<int32_t> most_{0};
  std::atomic<uint64_t> runs_{0};
};

// For calls of the core from this thread, until the node's run ends.
bs_threads borrow_threads(const OrtKernelContext* context, int32_t count);

}  // namespace blocksparse::ort
