// Both kernels run once for prepared weights, so they are plain: a thread takes every so-manyth element.
#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/common/folding.h"
#include "gpu/cuda/common/launching.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = 256;

BS_DEVICE double read(const void* vector, int32_t dtype, int32_t index) {
  if (dtype == BS_FLOAT16) return widen(static_cast<const Float16*>(vector)[index]);
  if (dtype == BS_BFLOAT16) return widen(static_cast<const BFloat16*>(vector)[index]);
  return dtype == BS_FLOAT32 ? static_cast<const float*>(vector)[index] : static_cast<const double*>(vector)[index];
}

__global__ void __launch_bounds__(kThreads) fold_vectors_kernel(const Folding job) {
  for (int32_t channel = blockIdx.x * kThreads + threadIdx.x; channel < job.channels; channel += gridDim.x * kThreads) {
    double values[BS_VECTOR_COUNT];
    BS_UNROLL
    for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
      const void* given = job.vectors[vector];
      values[vector] = given ? read(given, job.vector_dtypes[vector], channel) : neutral_value(vector);
    }
    fold_channel(job, channel, values);
  }
}

template <typename Element>
__global__ void __launch_bounds__(kThreads) round_filter_kernel(const Rounding job) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < job.count; index += step) {
    static_cast<Element*>(job.rounded)[index] = narrow<Element>(job.filter[index]);
  }
}

int64_t blocks_for(const Queue& queue, int64_t count) {
  return std::min<int64_t>(ceil_div(count, kThreads), queue.most_blocks[0]);
}

}  // namespace

void fold_vectors(const Queue& queue, const Folding& job) {
  launch(queue, fold_vectors_kernel, blocks_for(queue, job.channels), 1, kThreads, 0, job);
}

void round_filter(const Queue& queue, const Rounding& job) {
  const auto kernel = job.dtype == BS_FLOAT16 ? round_filter_kernel<Float16> : round_filter_kernel<BFloat16>;
  launch(queue, kernel, blocks_for(queue, job.count), 1, kThreads, 0, job);
}

}  // namespace blocksparse::cuda
