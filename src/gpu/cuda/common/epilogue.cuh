// The one place where the GPU applies a bs_epilogue: activation(scale * sum + bias + residual).
//
// A kernel that stores one result at a time calls `finish`. One that holds many in registers loads each channel's
// ScaleAndBias once, adds the residual as suits its layout, calls `activate` on the lot, and rounds with `narrow`.
#pragma once

#include <cmath>

#include "gpu/cuda/common/elements.cuh"

namespace blocksparse::cuda {

BS_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -1.44269504f)); }
BS_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

BS_DEVICE float error_function(float x) { return erff(x); }
BS_DEVICE double error_function(double x) { return erf(x); }

// Like every activation, it lets a NaN through.
template <typename Real>
BS_DEVICE Real clamp_to_0_6(Real x) {
  return x < 0 ? 0 : x > 6 ? 6 : x;
}

// A new activation is one more case here. These are too long to repeat for every register, so they are called.
template <typename Real>
__device__ __noinline__ Real activate_out_of_line(int32_t activation, Real x) {
  switch (activation) {
    case BS_SILU:
      return x * sigmoid(x);
    case BS_HARD_SILU:
      return x * (clamp_to_0_6(x + 3) * Real(1.0 / 6));
    case BS_GELU:
      return Real(0.5) * x * (1 + error_function(x * Real(0.70710678118654752)));
  }
  return x;
}

// Tests which activation it is once, however many values there are.
template <typename Real, int kCount>
BS_DEVICE void activate(const bs_epilogue& epilogue, Real (&values)[kCount]) {
  const int32_t activation = epilogue.activation;
  if (activation == BS_LINEAR) return;
  if (activation == BS_RELU) {
    BS_UNROLL for (Real& x : values) x = x < 0 ? 0 : x;
  } else if (activation == BS_RELU6) {
    BS_UNROLL for (Real& x : values) x = clamp_to_0_6(x);
  } else if (activation == BS_LEAKY_RELU) {
    const Real slope = epilogue.slope;
    BS_UNROLL for (Real& x : values) x = x < 0 ? slope * x : x;
  } else {
    BS_UNROLL for (Real& x : values) x = activate_out_of_line(activation, x);
  }
}

// Of one result channel, in a call on tensors of Element. A negative channel stands for none, and loads nothing.
template <typename Element>
struct ScaleAndBias {
  using Real = RealOf<Element>;

  ScaleAndBias() = default;
  BS_DEVICE ScaleAndBias(const bs_epilogue& epilogue, int32_t channel) {
    const bool is_wide = sizeof(Element) > 2 || epilogue.vector_dtype == BS_FLOAT32;
    const auto load = [&](const void* vector) {
      return is_wide ? static_cast<const Real*>(vector)[channel] : widen(static_cast<const Element*>(vector)[channel]);
    };
    if (channel >= 0 && epilogue.scale) scale = load(epilogue.scale);
    if (channel >= 0 && epilogue.bias) bias = load(epilogue.bias);
  }

  BS_DEVICE Real operator()(Real sum) const { return scale * sum + bias; }

  Real scale = 1, bias = 0;
};

// The whole epilogue for the result of `channel` that lies `offset` elements into its tensor.
template <typename Element>
BS_DEVICE Element finish(const bs_epilogue& epilogue, RealOf<Element> sum, int32_t channel, int64_t offset) {
  RealOf<Element> value[] = {ScaleAndBias<Element>(epilogue, channel)(sum)};
  if (epilogue.residual) value[0] += widen(static_cast<const Element*>(epilogue.residual)[offset]);
  activate(epilogue, value);
  return narrow<Element>(value[0]);
}

}  // namespace blocksparse::cuda
