// The threads that TensorFlow gives an op on the CPU, in the core's terms.
#pragma once

#include <algorithm>

#include "blocksparse.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace blocksparse {

inline bs_threads ThreadsOf(tensorflow::OpKernelContext* context) {
  const auto* threads = context->device()->tensorflow_cpu_worker_threads();
  const auto submit = [](void* pool, void (*task)(void*), void* argument) {
    static_cast<tensorflow::thread::ThreadPool*>(pool)->Schedule([task, argument] { task(argument); });
  };
  // tf.data lowers the limit on the threads that run its functions, and 0 there means none besides the caller.
  const int count = std::max(1, std::min(threads->num_threads, tensorflow::GetPerThreadMaxParallelism()));
  return {count, threads->workers, submit, nullptr};
}

}  // namespace blocksparse
