// Fills in CommonKernels.
#include "cpu/common/kernels/activations.h"
#include "cpu/common/kernels/outer_product.h"
#include "cpu/common/kernels/tile_weights.h"

namespace blocksparse::cpu {
namespace {

// Writes `count` values as reals, or `absent` if there are none, and then one more vector.
template <typename Element>
void widen(const void* values, int64_t count, RealOf<Element> absent, RealOf<Element>* to) {
  constexpr int kCount = kLanes<RealOf<Element>>;
  const VectorFor<Element> filler = absent - VectorFor<Element>{};
  for (int64_t i = 0; i < count; i += kCount) {
    store(to + i,
          values ? load_first(static_cast<const Element*>(values) + i, smaller<int64_t>(kCount, count - i)) : filler);
  }
  store(to + count, filler);
}

template <typename Element>
Epilogue prepare_epilogue(const bs_epilogue& given, int64_t channels, void* reals) {
  using Real = RealOf<Element>;
  Real *scale = static_cast<Real*>(reals), *bias = scale + channels + kLanes<Real>;
  const bool are_reals = given.vector_dtype == BS_FLOAT32 || given.vector_dtype == BS_FLOAT64;
  const auto copy = are_reals ? widen<Real> : widen<Element>;
  copy(given.scale, channels, 1, scale);
  copy(given.bias, channels, 0, bias);
  const auto activation = static_cast<bs_activation>(given.activation);
  const bool is_clamp = activation == BS_LINEAR || activation == BS_RELU || activation == BS_RELU6;
  return {scale,
          bias,
          is_clamp && activation != BS_LINEAR ? 0 : -__builtin_inff(),
          activation == BS_RELU6 ? 6 : __builtin_inff(),
          given.residual || !is_clamp,
          given.residual,
          is_clamp ? nullptr : Activations<Real>::apply,
          activation,
          given.slope};
}

template <typename Real>
void add(const void* terms, void* sums, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const int width = smaller<int64_t>(kLanes<Real>, count - i);
    Real* sum = static_cast<Real*>(sums) + i;
    store_first(sum, load_first(sum, width) + load_first(static_cast<const Real*>(terms) + i, width), width);
  }
}

void show_to_canary(const float* values, int64_t count, float* canary) {
  Floats seen = load(canary);
  for (int64_t i = 0; i < count; i += kFloats) seen += load_first(values + i, smaller<int64_t>(kFloats, count - i)) * 0;
  store(canary, seen);
}

}  // namespace

template <>
const CommonKernels& compiled<CommonKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    using Real = RealOf<Element>;
    CommonKernels kernels{kLanes<Real>, sizeof(Real),   kTileRows, prepare_epilogue<Element>,
                          add<Real>,    show_to_canary, {},        {}};
    if constexpr (std::is_same_v<Real, float>) {
      kernels.pack_tile_weights = pack_tile_weights<Element>;
      kernels.unpack_tile_weights = unpack_tile_weights<Element>;
    }
    return kernels;
  });
}

}  // namespace blocksparse::cpu
