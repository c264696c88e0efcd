#include "cpu/band.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"
#include "core/plan.h"

namespace blocksparse::cpu {

AxisTaps::AxisTaps(const ImageGrid& grid, int axis)
    : row(grid.axes[axis]), positions(ceil_div(row.result_size, row.result_step)), first_tap{0} {
  for (int32_t phase = 0; phase < row.result_step; ++phase) {
    for (const Run& run : grid.runs_of(axis, phase)) {
      const int64_t position = run.first_result / row.result_step;
      if (run.count > 0) taps.push_back({run.tap, run.first_source - position * row.source_step});
    }
    first_tap.push_back(taps.size());
  }
}

bool AxisTaps::is_contiguous() const {
  if (row.result_step > 1 || row.source_step > 1 || taps.size() != size_t(row.filter_size) || taps.size() < 2)
    return false;
  const int64_t direction = taps[1].offset > taps[0].offset ? 1 : -1;
  for (int32_t tap = 0; tap < row.filter_size; ++tap) {
    if (taps[tap].index != tap || taps[tap].offset != taps[0].offset + tap * direction) return false;
  }
  return true;
}

AxisTaps AxisTaps::in_runs(const WinogradSize& size) const {
  AxisTaps runs = *this;
  runs.is_in_runs = true;
  runs.row.result_step = runs.row.source_step = size.results;
  runs.row.filter_size = size.points();
  runs.positions = ceil_div(positions, size.results);
  runs.taps.clear();
  runs.first_tap = {0};
  for (int32_t point = 0; point < size.points(); ++point) {
    runs.taps.push_back({point, std::min(taps.front().offset, taps.back().offset) + point});
    runs.first_tap.push_back(point + 1);
  }
  return runs;
}

BandAxis::BandAxis(const AxisTaps& axis, int64_t band_length, int64_t longest_halo)
    : length(band_length), count(ceil_div(axis.positions, length)), pitch(length), places(axis.taps.size()) {
  const int64_t step = axis.row.source_step;
  const auto rank = [&](int32_t tap) {
    const int64_t offset = axis.taps[tap].offset;
    return std::pair{offset - floor_div(offset, step) * step, offset};
  };
  std::vector<int32_t> order(axis.taps.size());
  std::iota(order.begin(), order.end(), 0);
  if (!axis.is_in_runs) std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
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
  box_size = slots({axes[0]->length, axes[1]->length, axes[2]->length}, samples);
  result_vectors = ceil_div(box_size, lanes);
  for (int axis = 0; axis < 3; ++axis) {
    box_size += axes[axis]->halo * strides[axis];
    boxes *= axes[axis]->segments.size();
  }
  box_size = round_up(box_size, lanes);
}

int64_t BandShape::slots(const std::array<int64_t, 3>& lengths, int64_t sample_count) const {
  int64_t last = (sample_count - 1) * sample_stride;
  for (int axis = 0; axis < 3; ++axis) last += (lengths[axis] - 1) * strides[axis];
  return last + 1;
}

int64_t plane_size_for(int64_t slots, const Kernels& kernels) {
  const int64_t line = 64 / kernels.real_bytes;
  return (ceil_div(slots + kernels.lanes, line) | 1) * line;
}

TensorStrides::TensorStrides(bool channels_last, int64_t channels, const std::array<int64_t, 3>& sizes) {
  const int64_t pixel = channels_last ? channels : 1, positions = sizes[0] * sizes[1] * sizes[2];
  axes = {sizes[1] * sizes[2] * pixel, sizes[2] * pixel, pixel};
  sample = positions * channels;
  channel = channels_last ? 1 : positions;
}

Bands::Bands(std::array<AxisTaps, 3> axis_taps, std::array<BandAxis, 3> band_axes, int64_t batch, int64_t samples,
             int64_t lanes)
    : image(std::move(axis_taps)),
      axes(std::move(band_axes)),
      shape({&axes[0], &axes[1], &axes[2]}, samples, lanes),
      batch_(batch) {
  std::array<std::vector<int32_t>, 3> with_taps;
  for (int axis = 0; axis < 3; ++axis) {
    for (size_t phase = 0; phase + 1 < image[axis].first_tap.size(); ++phase) {
      if (image[axis].first_tap[phase + 1] > image[axis].first_tap[phase]) with_taps[axis].push_back(phase);
    }
  }
  for (int32_t z : with_taps[0]) {
    for (int32_t y : with_taps[1]) {
      for (int32_t x : with_taps[2]) add_phase({z, y, x});
    }
  }
}

void Bands::add_phase(const std::array<int32_t, 3>& phase) {
  phases_.push_back(taps_of(phase));
  const auto first = [&](int axis) { return image[axis].first_tap[phase[axis]]; };
  const auto end = [&](int axis) { return image[axis].first_tap[phase[axis] + 1]; };
  std::array<int32_t, 3> tap;
  for (tap[0] = first(0); tap[0] < end(0); ++tap[0]) {
    for (tap[1] = first(1); tap[1] < end(1); ++tap[1]) {
      for (tap[2] = first(2); tap[2] < end(2); ++tap[2]) {
        int64_t index = 0, box = 0, slot = 0;
        for (int axis = 0; axis < 3; ++axis) {
          const BandAxis::Place place = axes[axis].places[tap[axis]];
          index = index * image[axis].row.filter_size + image[axis].taps[tap[axis]].index;
          box = box * axes[axis].segments.size() + place.segment;
          slot += place.shift * shape.strides[axis];
        }
        live_taps_.push_back(index);
        tap_slots.push_back(box * shape.box_size + slot);
      }
    }
  }
}

TapRange Bands::taps_of(const std::array<int32_t, 3>& phase) const {
  TapRange range{0, 1};
  for (int axis = 0; axis < 3; ++axis) {
    const int32_t* first = &image[axis].first_tap[phase[axis]];
    range.first = range.first * image[axis].taps.size() + range.count * first[0];
    range.count *= first[1] - first[0];
  }
  return range;
}

Taps Bands::taps() const {
  const int32_t count = image[0].row.filter_size * image[1].row.filter_size * image[2].row.filter_size;
  const bool in_order =
      phases_.size() == 1 && phases_[0].count == count && std::is_sorted(live_taps_.begin(), live_taps_.end());
  return {count, table_of(live_taps_), table_of(phases_), in_order};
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
  band.vectors = ceil_div(shape.slots(band.lengths, band.samples), shape.lanes);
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

void Bands::map_results(const Band& band, const std::array<int32_t, 3>& phase, const TensorStrides& tensor,
                        int64_t* offsets) const {
  std::fill_n(offsets, band.vectors * shape.lanes, -1);
  const auto line = [&](int axis) {
    const AxisRow& row = image[axis].row;
    return Line{band.first[axis] * row.result_step + phase[axis], row.result_step, band.lengths[axis], row.result_size};
  };
  map_box(band, {line(0), line(1), line(2)}, tensor, offsets);
}

int32_t cut_pieces(const int64_t* offsets, int32_t slots, int64_t step, int32_t lanes, bool cover_padding,
                   Piece* pieces) {
  int32_t piece_count = 0;
  for (int32_t slot = 0, covered = 0; slot < slots;) {
    const int64_t offset = offsets[slot];
    int32_t count = offset >= 0;
    while (count && count < lanes && slot + count < slots && offsets[slot + count] == offset + count * step) ++count;
    if (count > 0 || (cover_padding && slot >= covered)) {
      pieces[piece_count++] = {std::max<int64_t>(offset, 0), slot, count};
      covered = slot + lanes;
    }
    slot += std::max(count, 1);
  }
  return piece_count;
}

}  // namespace blocksparse::cpu
