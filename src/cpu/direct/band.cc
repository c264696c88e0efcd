#include "cpu/direct/band.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"

namespace blocksparse::cpu {

BandAxis::BandAxis(const AxisTaps& axis, int64_t band_length, int64_t longest_halo, bool keeps_order)
    : length(band_length), count(ceil_div(axis.positions, length)), pitch(length), places(axis.taps.size()) {
  const int64_t step = axis.row.source_step;
  const auto rank = [&](int32_t tap) {
    const int64_t offset = axis.taps[tap].offset;
    return std::pair{offset - floor_div(offset, step) * step, offset};
  };
  std::vector<int32_t> order(axis.taps.size());
  std::iota(order.begin(), order.end(), 0);
  if (!keeps_order) std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
  for (int32_t tap : order) {
    const int64_t offset = axis.taps[tap].offset, distance = segments.empty() ? 0 : offset - segments.back().offset;
    if (segments.empty() || distance % step != 0 || distance / step > longest_halo) segments.push_back({offset, 0});
    Segment& segment = segments.back();
    segment.halo = (offset - segment.offset) / step;
    places[tap] = {static_cast<int32_t>(segments.size() - 1), static_cast<int32_t>(segment.halo)};
  }
  for (const Segment& segment : segments) {
    const int64_t extent = length + segment.halo;
    const int64_t zeros_before = ceil_div(-segment.offset, step);
    const int64_t zeros_behind = extent - ceil_div(axis.row.source_size - segment.offset, step);
    const int64_t shared = count == 1 ? std::max<int64_t>(std::min(zeros_before, zeros_behind), 0) : 0;
    pitch = std::max(pitch, extent - shared);
    halo = std::max(halo, segment.halo);
  }
}

BandShape::BandShape(const std::array<const BandAxis*, 3>& axes, int64_t band_samples, int64_t vector_lanes)
    : samples(band_samples), lanes(vector_lanes), boxes(1) {
  const int64_t row = axes[2]->pitch;
  if (axes[0]->halo == 0 && axes[1]->halo == 0) {  // no halo to save, so each sample may stay in one piece
    strides = {axes[1]->pitch * row, row, 1};
    sample_stride = axes[0]->pitch * strides[0];
  } else {
    strides = {axes[1]->pitch * samples * row, samples * row, 1};
    sample_stride = row;
  }
  box_size = result_pixels = pixels({axes[0]->length, axes[1]->length, axes[2]->length}, samples);
  result_vectors = ceil_div(box_size, lanes);
  for (int axis = 0; axis < 3; ++axis) {
    box_size += axes[axis]->halo * strides[axis];
    boxes *= axes[axis]->segments.size();
  }
  box_size = round_up(box_size, lanes);
}

int64_t BandShape::pixels(const std::array<int64_t, 3>& lengths, int64_t sample_count) const {
  int64_t last = (sample_count - 1) * sample_stride;
  for (int axis = 0; axis < 3; ++axis) last += (lengths[axis] - 1) * strides[axis];
  return last + 1;
}

int64_t plane_size_for(int64_t pixels, const CommonKernels& kernels) {
  const int64_t line = 64 / kernels.real_bytes;
  return (ceil_div(pixels + kernels.lanes, line) | 1) * line;
}

TensorStrides::TensorStrides(bool channels_last, int64_t channels, const std::array<int64_t, 3>& sizes) {
  const int64_t step = channels_last ? channels : 1, positions = sizes[0] * sizes[1] * sizes[2];
  axes = {sizes[1] * sizes[2] * step, sizes[2] * step, step};
  sample = positions * channels;
  channel = channels_last ? 1 : positions;
}

Bands::Bands(std::shared_ptr<const ImageTaps> image_taps, std::array<BandAxis, 3> band_axes, int64_t batch,
             int64_t samples, int64_t lanes)
    : taps(std::move(image_taps)),
      image(taps->axes),
      axes(std::move(band_axes)),
      shape({&axes[0], &axes[1], &axes[2]}, samples, lanes),
      batch_(batch) {
  taps->for_each_tap([&](const std::array<int32_t, 3>& tap) {
    int64_t box = 0, pixel = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const BandAxis::Place place = axes[axis].places[tap[axis]];
      box = box * axes[axis].segments.size() + place.segment;
      pixel += place.shift * shape.strides[axis];
    }
    tap_pixels.push_back(box * shape.box_size + pixel);
  });
}

int64_t Bands::count() const { return ceil_div(batch_, shape.samples) * axes[0].count * axes[1].count * axes[2].count; }

Band Bands::operator[](int64_t index) const {
  Band band;
  for (int axis = 2; axis >= 0; --axis) {
    band.first[axis] = index % axes[axis].count * axes[axis].length;
    band.lengths[axis] = std::min(axes[axis].length, image[axis].positions - band.first[axis]);
    index /= axes[axis].count;
  }
  band.first_sample = index * shape.samples;
  band.samples = std::min(shape.samples, batch_ - band.first_sample);
  band.pixels = shape.pixels(band.lengths, band.samples);
  band.vectors = ceil_div(band.pixels, shape.lanes);
  return band;
}

void Bands::map_box(const Band& band, const std::array<Line, 3>& lines, const TensorStrides& tensor,
                    int64_t* offsets) const {
  std::array<int64_t, 3> first, end;
  for (int axis = 0; axis < 3; ++axis) {
    const Line& line = lines[axis];
    first[axis] = std::max<int64_t>(ceil_div(-line.start, line.step), 0);
    end[axis] = std::min(ceil_div(line.size - line.start, line.step), line.count);
  }
  const auto offset = [&](int axis, int64_t i) {
    return (lines[axis].start + i * lines[axis].step) * tensor.axes[axis];
  };
  for (int64_t z = first[0]; z < end[0]; ++z) {
    for (int64_t y = first[1]; y < end[1]; ++y) {
      for (int64_t n = 0; n < band.samples; ++n) {
        int64_t* row = offsets + z * shape.strides[0] + y * shape.strides[1] + n * shape.sample_stride;
        const int64_t start = (band.first_sample + n) * tensor.sample + offset(0, z) + offset(1, y) + offset(2, 0);
        const int64_t step = lines[2].step * tensor.axes[2], stop = end[2];
        for (int64_t x = first[2]; x < stop; ++x) row[x] = start + x * step;
      }
    }
  }
}

void Bands::map_sources(const Band& band, const TensorStrides& tensor, int64_t* offsets) const {
  std::fill_n(offsets, shape.boxes * shape.box_size, -1);
  const auto line = [&](int axis, const BandAxis::Segment& segment) {
    const AxisRow& row = image[axis].row;
    return Line{band.first[axis] * row.source_step + segment.offset, row.source_step, band.lengths[axis] + segment.halo,
                row.source_size};
  };
  for (const auto& z : axes[0].segments) {
    for (const auto& y : axes[1].segments) {
      for (const auto& x : axes[2].segments) {
        map_box(band, {line(0, z), line(1, y), line(2, x)}, tensor, offsets);
        offsets += shape.box_size;
      }
    }
  }
}

void Bands::map_results(const Band& band, const Phase& phase, const TensorStrides& tensor, int64_t* offsets) const {
  std::fill_n(offsets, band.vectors * shape.lanes, -1);
  const auto line = [&](int axis) {
    const AxisRow& row = image[axis].row;
    return Line{band.first[axis] * row.result_step + phase[axis], row.result_step, band.lengths[axis], row.result_size};
  };
  map_box(band, {line(0), line(1), line(2)}, tensor, offsets);
}

int32_t cut_pieces(const int64_t* offsets, int32_t pixels, int64_t step, int32_t lanes, bool cover_padding,
                   Piece* pieces) {
  int32_t piece_count = 0;
  for (int32_t pixel = 0, covered = 0; pixel < pixels;) {
    const int64_t offset = offsets[pixel];
    int32_t count = offset >= 0;
    while (count && count < lanes && pixel + count < pixels && offsets[pixel + count] == offset + count * step) ++count;
    if (count > 0 || (cover_padding && pixel >= covered)) {
      pieces[piece_count++] = {std::max<int64_t>(offset, 0), pixel, count};
      covered = pixel + lanes;
    }
    pixel += std::max(count, 1);
  }
  return piece_count;
}

}  // namespace blocksparse::cpu
