// Fills in BatchNormKernels.
#include "cpu/batch_norm/kernels.h"
#include "cpu/common/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

// One vector of channels in one row.
template <bool kIsWhole>
struct Place {
  BS_INLINE Floats read(const float* image) const {
    return kIsWhole ? load(image + element) : load_first(image + element, width);
  }
  BS_INLINE void write(float* image, Floats values) const {
    kIsWhole ? store(image + element, values) : store_first(image + element, values, width);
  }
  BS_INLINE Floats of(const float* vector) const { return load(vector + channel); }
  BS_INLINE void add_to(float* vector, Floats values) const { store(vector + channel, of(vector) + values); }

  int64_t element, channel;
  int width;
};

template <typename Visit>
BS_INLINE void sweep(const NormTile& tile, Visit visit) {
  const int rest = tile.channels % kFloats, whole = tile.channels - rest;
  for (int64_t row = 0, first = tile.first_element; row < tile.rows; ++row, first += tile.row_step) {
    for (int64_t channel = 0; channel < whole; channel += kFloats)
      visit(Place<true>{first + channel, channel, kFloats});
    if (rest) visit(Place<false>{first + whole, whole, rest});
  }
}

template <typename At>
BS_INLINE Floats normalised(const NormTile& tile, At at, Floats centred) {
  return at.of(tile.scale) * centred + at.of(tile.beta);
}

// `value` is the activation's input or its output: both are between the floor and the ceiling, or neither is.
BS_INLINE Floats through_activation(const NormTile& tile, Floats value, Floats gradient) {
  return (value <= tile.floor) | (value >= tile.ceiling) ? Floats{} : gradient;
}

// The kernels copy their arguments, which any store might otherwise have changed.

// The mean of the first rows. A single row might be an outlier, whose distance from the others would cancel instead.
void find_centre(NormTile tile, const float* sums) {
  constexpr int64_t kRows = 16;
  tile.rows = smaller(tile.rows, kRows);
  const float share = 1.0f / tile.rows;
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA {
    auto in_first_row = at;
    in_first_row.element = tile.first_element + at.channel;
    at.add_to(tile.centre, (at.read(sums) - in_first_row.read(sums)) * share);
  });
  tile.rows = 1;
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA { at.add_to(tile.centre, at.read(sums)); });
}

void total_moments(const NormTile& original, const bs_batch_norm& norm) {
  const NormTile tile = original;
  const float* sums = norm.sums;
  find_centre(tile, sums);
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA {
    const Floats difference = at.read(sums) - at.of(tile.centre);
    at.add_to(tile.totals[0], difference);
    at.add_to(tile.totals[1], difference * difference);
  });
}

void normalise(const NormTile& original, const bs_batch_norm& original_norm) {
  const NormTile tile = original;
  const bs_batch_norm norm = original_norm;
  const Floats floor = tile.floor - Floats{}, ceiling = tile.ceiling - Floats{};
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA {
    Floats value = normalised(tile, at, at.read(norm.sums) - at.of(tile.mean));
    if (norm.residual) value += at.read(norm.residual);
    value = value < floor ? floor : value;  // a NaN passes
    at.write(norm.output, value > ceiling ? ceiling : value);
  });
}

// Without a residual, computing the activation's input again is quicker than reading its output.
void total_gradients(const NormTile& original, const bs_batch_norm& norm, const bs_batch_norm_gradients& originals) {
  const NormTile tile = original;
  const bs_batch_norm_gradients gradients = originals;
  const float *sums = norm.sums, *output = norm.output;
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA {
    const Floats centred = at.read(sums) - at.of(tile.mean);
    const Floats value = gradients.residual ? at.read(output) : normalised(tile, at, centred);
    const Floats gradient = through_activation(tile, value, at.read(gradients.output));
    if (gradients.residual) at.write(gradients.residual, gradient);
    at.add_to(tile.totals[0], gradient);
    at.add_to(tile.totals[1], gradient * centred);
  });
}

void gradient_of_sums(const NormTile& original, const bs_batch_norm& norm, const bs_batch_norm_gradients& originals) {
  const NormTile tile = original;
  const bs_batch_norm_gradients gradients = originals;
  const float* sums = norm.sums;
  sweep(tile, [&](auto at) BS_INLINE_LAMBDA {
    const Floats centred = at.read(sums) - at.of(tile.mean);
    const Floats gradient = gradients.residual
                                ? at.read(gradients.residual)
                                : through_activation(tile, normalised(tile, at, centred), at.read(gradients.output));
    at.write(gradients.sums, at.of(tile.scale) * gradient + (at.of(tile.slope) * centred + at.of(tile.shift)));
  });
}

}  // namespace

template <>
const BatchNormKernels& compiled<BatchNormKernels, kThisIsa>(int32_t) {
  static const BatchNormKernels kTable{total_moments, normalise, total_gradients, gradient_of_sums};
  return kTable;
}

}  // namespace blocksparse::cpu
