// A band is a box of positions and samples that is packed and computed together.
//
// Along each axis the sources fall into segments: one for each remainder of the stride, and more where a dilation
// spreads the taps far apart. A channel's plane holds a box of pixels for each combination of segments, all with the
// same pitches. Every tap is then one constant offset from a result's pixel, and vectors run straight on from row to
// row, idling only over the halo between rows. Samples lie between the rows, so that folding them in adds no halo.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "cpu/common/taps.h"
#include "cpu/direct/kernels.h"

namespace blocksparse::cpu {

struct BandAxis {
  // With `keeps_order`, the segments follow the order of the taps rather than that of their offsets.
  BandAxis(const AxisTaps& taps, int64_t band_length, int64_t longest_halo, bool keeps_order);

  struct Segment {
    int64_t offset, halo;
  };
  struct Place {
    int32_t segment, shift;
  };
  int64_t length, count;  // of the bands
  int64_t pitch;          // at most length + halo: a row's padding behind may be the next row's padding in front
  int64_t halo = 0;
  std::vector<Segment> segments;
  std::vector<Place> places;  // of each tap
};

// Whether the last vector of so many pixels can be folded.
inline bool can_fold_last(int64_t pixels, const CommonKernels& kernels) {
  return pixels > kernels.lanes && (pixels - 1) % kernels.lanes < foldable_positions(kernels.lanes, kernels.real_bytes);
}

// The sizes that follow from a band's axes, in pixels.
struct BandShape {
  BandShape(const std::array<const BandAxis*, 3>& axes, int64_t band_samples, int64_t vector_lanes);

  int64_t pixels(const std::array<int64_t, 3>& lengths, int64_t sample_count) const;

  int64_t samples, lanes;
  std::array<int64_t, 3> strides;
  int64_t sample_stride;
  int64_t result_pixels, result_vectors;
  int64_t box_size, boxes;  // whole vectors; the lanes past the last result may read on into the next box
};

// Planes lie an odd number of cache lines apart, so that they spread over the sets of a cache. There is room behind
// each for one vector's overshoot.
int64_t plane_size_for(int64_t pixels, const CommonKernels& kernels);

struct Band {
  std::array<int64_t, 3> first, lengths;
  int64_t first_sample, samples, pixels, vectors;
};

// How a tensor lies in memory, in elements.
struct TensorStrides {
  TensorStrides(bool channels_last, int64_t channels, const std::array<int64_t, 3>& sizes);

  std::array<int64_t, 3> axes;
  int64_t sample, channel;
};

// The bands of one call.
class Bands {
 public:
  Bands(std::shared_ptr<const ImageTaps> image_taps, std::array<BandAxis, 3> band_axes, int64_t batch, int64_t samples,
        int64_t lanes);

  int64_t count() const;
  Band operator[](int64_t index) const;

  // These write the offset in the tensor of each pixel, or -1 for padding.
  void map_sources(const Band& band, const TensorStrides& tensor, int64_t* offsets) const;
  void map_results(const Band& band, const Phase& phase, const TensorStrides& tensor, int64_t* offsets) const;

  const std::shared_ptr<const ImageTaps> taps;
  const ImageAxes& image;
  const std::array<BandAxis, 3> axes;
  const BandShape shape;
  std::vector<int64_t> tap_pixels;  // of each live tap: where in a plane the first result's source lies

 private:
  // Along one axis, pixel i < count lies at start + i * step if that is within the size.
  struct Line {
    int64_t start, step, count, size;
  };
  void map_box(const Band& band, const std::array<Line, 3>& lines, const TensorStrides& tensor, int64_t* offsets) const;

  int64_t batch_;
};

// Describes pixels as pieces and returns their number. With `cover_padding`, each pixel lies within a vector of the
// start of a piece.
int32_t cut_pieces(const int64_t* offsets, int32_t pixels, int64_t step, int32_t lanes, bool cover_padding,
                   Piece* pieces);

}  // namespace blocksparse::cpu
