#include "cpu/positions.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"

namespace blocksparse::cpu {
namespace {

Bands single_positions(const ImageGrid& grid) {
  const std::array<AxisTaps, 3> image{AxisTaps(grid, 0), AxisTaps(grid, 1), AxisTaps(grid, 2)};
  return {image, {BandAxis(image[0], 1, 0), BandAxis(image[1], 1, 0), BandAxis(image[2], 1, 0)}, 1, 1, 1};
}

void fill_addresses(const char* first, uint64_t step, int64_t count, const char** addresses) {
  typedef uint64_t Pair __attribute__((vector_size(16)));
  Pair pair = reinterpret_cast<uint64_t>(first) + Pair{0, step};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count - 1; i += 2, pair += 2 * step) std::memcpy(addresses + i, &pair, sizeof pair);
  addresses[count - 1] = first + (count - 1) * step;
}

}  // namespace

Positions::Positions(const ImageGrid& image, int64_t batch) : order_(single_positions(image)), batch_(batch) {
  for (int64_t number = 0; number < image.phase_count(); ++number) {
    const Triple lengths = lengths_of(phase_of(number));
    first_chunks_.push_back(chunk_count() + ceil_div(batch * lengths[0] * lengths[1] * lengths[2], kChunkPositions));
  }
}

int64_t Positions::phase_number(int64_t chunk) const {
  return std::upper_bound(first_chunks_.begin(), first_chunks_.end(), chunk) - first_chunks_.begin() - 1;
}

std::pair<int64_t, int64_t> Positions::place_in_phase(int64_t chunk) const {
  const int64_t number = phase_number(chunk);
  return {chunk - first_chunks_[number], first_chunks_[number + 1] - first_chunks_[number]};
}

std::array<int32_t, 3> Positions::phase_of(int64_t number) const {
  std::array<int32_t, 3> phase;
  for (int axis = 2; axis >= 0; number /= order_.image[axis--].row.result_step) {
    phase[axis] = number % order_.image[axis].row.result_step;
  }
  return phase;
}

Positions::Triple Positions::lengths_of(const std::array<int32_t, 3>& phase) const {
  Triple lengths;
  for (int axis = 0; axis < 3; ++axis) {
    lengths[axis] = ceil_div(order_.image[axis].row.result_size - phase[axis], order_.image[axis].row.result_step);
  }
  return lengths;
}

std::pair<Chunk, int32_t> Positions::map(int64_t chunk, const Rows& source, const Rows& result, const char** sources,
                                         char** results) const {
  const int64_t number = phase_number(chunk);
  const std::array<int32_t, 3> phase = phase_of(number);
  const Triple lengths = lengths_of(phase);
  const TapRange taps = order_.taps_of(phase);

  Triple at;
  int64_t sample = (chunk - first_chunks_[number]) * kChunkPositions;
  for (int axis = 2; axis >= 0; sample /= lengths[axis--]) at[axis] = sample % lengths[axis];
  int32_t done = 0;
  while (done < kChunkPositions && sample < batch_) {
    const int64_t count = std::min<int64_t>(kChunkPositions - done, lengths[2] - at[2]);
    map_row(phase, sample, at, count, source, sources + done);
    int64_t index = sample;
    for (int axis = 0; axis < 3; ++axis) {
      const AxisRow& row = order_.image[axis].row;
      index = index * row.result_size + at[axis] * row.result_step + phase[axis];
    }
    for (int64_t x = 0; x < count; ++x)
      results[done++] = result.start + (index + x * order_.image[2].row.result_step) * result.bytes;
    at[2] = 0;
    if (++at[1] == lengths[1]) at[1] = 0, ++at[0];
    if (at[0] == lengths[0]) at[0] = 0, ++sample;
  }
  std::fill(results + done, results + kChunkPositions, result.spare);
  for (int32_t tap = 0; tap < taps.count; ++tap) {
    std::fill(sources + tap * kChunkPositions + done, sources + (tap + 1) * kChunkPositions, source.spare);
  }
  return {{done, taps.count, sources, results}, taps.first};
}

void Positions::map_row(const std::array<int32_t, 3>& phase, int64_t sample, const Triple& at, int64_t count,
                        const Rows& source, const char** sources) const {
  const auto taps = [&](int axis) {
    const AxisTaps& own = order_.image[axis];
    return Table<AxisTaps::Tap>{own.taps.data() + own.first_tap[phase[axis]],
                                own.first_tap[phase[axis] + 1] - own.first_tap[phase[axis]]};
  };
  const AxisRow &depth = order_.image[0].row, &height = order_.image[1].row, &width = order_.image[2].row;
  for (const AxisTaps::Tap& z_tap : taps(0)) {
    for (const AxisTaps::Tap& y_tap : taps(1)) {
      const int64_t z = at[0] * depth.source_step + z_tap.offset, y = at[1] * height.source_step + y_tap.offset;
      const bool is_inside = z >= 0 && z < depth.source_size && y >= 0 && y < height.source_size;
      const int64_t row =
          is_inside ? ((sample * depth.source_size + z) * height.source_size + y) * width.source_size : 0;
      const uint64_t size = is_inside ? width.source_size : 0;
      const char *start = source.start + row * source.bytes, *spare = source.spare;
      const int64_t step = width.source_step, bytes = source.bytes;
      for (const AxisTaps::Tap& x_tap : taps(2)) {
        const int64_t x = at[2] * step + x_tap.offset;
        int64_t first = 0, end = count;
        while (first < end && static_cast<uint64_t>(x + first * step) >= size) sources[first++] = spare;
        while (first < end && static_cast<uint64_t>(x + (end - 1) * step) >= size) sources[--end] = spare;
        if (first < end) fill_addresses(start + (x + first * step) * bytes, step * bytes, end - first, sources + first);
        sources += kChunkPositions;
      }
    }
  }
}

}  // namespace blocksparse::cpu
