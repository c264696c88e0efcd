// A band is a box of positions and samples that is packed and computed together.
//
// Positions are counted within a phase, so a stride leaves no holes. Along each axis the sources fall into segments:
// one for each remainder of the stride, and more where a dilation spreads the taps far apart. A channel's plane holds a
// box of slots for each combination of segments, all with the same pitches. Every tap is then one constant offset from
// a result's slot, and vectors run straight on from row to row, idling only over the halo between rows. Samples lie
// between the rows, so that folding them in adds no halo.
#pragma once

#include <array>
#include <vector>

#include "cpu/kernels.h"

namespace blocksparse::cpu {

// The taps of one axis that land in the image, in order of phase. Position q reads source q * step + offset.
struct AxisTaps {
  AxisTaps(const ImageGrid& grid, int axis);

  // Whether every tap is live and reads the position next to the last one's, with no stride.
  bool is_contiguous() const;
  // A contiguous axis as Winograd's algorithm sees it. A position is a run of results, each in a phase of its own.
  // Each of its sources is a tap with a segment of its own, and in place of the phases' taps come the points.
  AxisTaps in_runs(const WinogradSize& size) const;

  struct Tap {
    int32_t index;
    int64_t offset;
  };
  AxisRow row;
  int64_t positions;  // in the longest phase
  std::vector<Tap> taps;
  std::vector<int32_t> first_tap;  // of each phase, and then the end
  bool is_in_runs = false;
};

struct BandAxis {
  BandAxis(const AxisTaps& taps, int64_t band_length, int64_t longest_halo);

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

// The sizes that follow from a band's axes, in slots.
struct BandShape {
  BandShape(const std::array<const BandAxis*, 3>& axes, int64_t band_samples, int64_t vector_lanes);

  int64_t slots(const std::array<int64_t, 3>& lengths, int64_t sample_count) const;

  int64_t samples, lanes;
  std::array<int64_t, 3> strides;
  int64_t sample_stride;
  int64_t result_vectors;
  int64_t box_size, boxes;  // whole vectors; the lanes past the last result may read on into the next box
};

// Planes lie an odd number of cache lines apart, so that they spread over the sets of a cache. There is room behind
// each for one vector's overshoot.
int64_t plane_size_for(int64_t slots, const Kernels& kernels);

struct Band {
  std::array<int64_t, 3> first, lengths;
  int64_t first_sample, samples, vectors;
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
  Bands(std::array<AxisTaps, 3> axis_taps, std::array<BandAxis, 3> band_axes, int64_t batch, int64_t samples,
        int64_t lanes);

  int64_t count() const;
  Band operator[](int64_t index) const;

  // These write the offset in the tensor of each slot, or -1 for padding.
  void map_sources(const Band& band, const TensorStrides& tensor, int64_t* offsets) const;
  void map_results(const Band& band, const std::array<int32_t, 3>& phase, const TensorStrides& tensor,
                   int64_t* offsets) const;

  TapRange taps_of(const std::array<int32_t, 3>& phase) const;
  Taps taps() const;

  const std::array<AxisTaps, 3> image;
  const std::array<BandAxis, 3> axes;
  const BandShape shape;
  std::vector<int64_t> tap_slots;  // of each live tap: where in a plane the first result's source lies

 private:
  // Along one axis, slot i < count lies at start + i * step if that is within the size.
  struct Line {
    int64_t start, step, count, size;
  };
  void map_box(const Band& band, const std::array<Line, 3>& lines, const TensorStrides& tensor, int64_t* offsets) const;
  void add_phase(const std::array<int32_t, 3>& phase);

  int64_t batch_;
  std::vector<int32_t> live_taps_;
  std::vector<TapRange> phases_;
};

// Describes slots as pieces and returns their number. With `cover_padding`, each slot lies within a vector of the
// start of a piece.
int32_t cut_pieces(const int64_t* offsets, int32_t slots, int64_t step, int32_t lanes, bool cover_padding,
                   Piece* pieces);

}  // namespace blocksparse::cpu
