// The two jobs that turn a call's weights into what back ends take. The CPU's code for them is in folding.cc, and the
// GPU's in gpu/cuda/common/folding.cu.
#pragma once

#include <cmath>

#include "blocksparse_call.h"
#include "core/tables.h"

namespace blocksparse {

// Makes one scale and one bias of all the epilogue's vectors.
struct Folding {
  const void* vectors[BS_VECTOR_COUNT];  // each may be null
  int32_t vector_dtypes[BS_VECTOR_COUNT];
  double epsilon;
  int32_t channels;
  bool is_double;  // or else the results are float32
  void* folded;    // the scales, then the biases
};

// What stands for a vector that the call lacks.
BS_ANYWHERE inline double neutral_value(int vector) {
  return vector == BS_SCALE || vector == BS_GAMMA || vector == BS_VARIANCE ? 1 : 0;
}

// Stores a channel's scale and bias, given its element of each vector.
BS_ANYWHERE inline void fold_channel(const Folding& job, int32_t channel, const double (&values)[BS_VECTOR_COUNT]) {
  const double factor = values[BS_GAMMA] / sqrt(values[BS_VARIANCE] + job.epsilon);
  const double scale = factor * values[BS_SCALE], bias = factor * (values[BS_BIAS] - values[BS_MEAN]) + values[BS_BETA];
  if (job.is_double) {
    static_cast<double*>(job.folded)[channel] = scale;
    static_cast<double*>(job.folded)[job.channels + channel] = bias;
  } else {
    static_cast<float*>(job.folded)[channel] = static_cast<float>(scale);
    static_cast<float*>(job.folded)[job.channels + channel] = static_cast<float>(bias);
  }
}

// Rounds a float32 filter to the images' half precision.
struct Rounding {
  const float* filter;
  int64_t count;
  int32_t dtype;
  void* rounded;
};

void fold_on_host(const Folding& job);
void round_on_host(const Rounding& job);

}  // namespace blocksparse
