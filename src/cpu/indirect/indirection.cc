#include "cpu/indirect/indirection.h"

#include <algorithm>
#include <cstring>

#include "cpu/common/costs.h"
#include "cpu/common/parts.h"

namespace blocksparse::cpu {
namespace {

void fill_addresses(const char* first, uint64_t step, int64_t count, const char** addresses) {
  typedef uint64_t Pair __attribute__((vector_size(16)));
  Pair pair = reinterpret_cast<uint64_t>(first) + Pair{0, step};
#pragma GCC unroll 4
  for (int64_t i = 0; i < count - 1; i += 2, pair += 2 * step) std::memcpy(addresses + i, &pair, sizeof pair);
  addresses[count - 1] = first + (count - 1) * step;
}

}  // namespace

Indirection::Indirection(const Request& request, int32_t granule, int32_t joined_taps)
    : taps_(request.taps), batch_(request.call.batch), granule_(granule), joined_taps_(joined_taps) {
  for (int64_t number = 0; number < request.image.phase_count(); ++number) {
    const Triple lengths = lengths_of(phase_of(number));
    const int64_t count = ceil_div(batch_ * lengths[0] * lengths[1] * lengths[2], kBufferPositions);
    first_buffers_.push_back(buffer_count() + (count > 2 ? round_up(count, kNominalThreads) : count));
  }
}

Phase Indirection::phase_of(int64_t number) const {
  Phase phase;
  for (int axis = 2; axis >= 0; number /= taps_->axes[axis--].row.result_step) {
    phase[axis] = number % taps_->axes[axis].row.result_step;
  }
  return phase;
}

Indirection::Triple Indirection::lengths_of(const Phase& phase) const {
  Triple lengths;
  for (int axis = 0; axis < 3; ++axis) {
    lengths[axis] = ceil_div(taps_->axes[axis].row.result_size - phase[axis], taps_->axes[axis].row.result_step);
  }
  return lengths;
}

Indirection::Filled Indirection::fill(int64_t index, const Images& images, const char** sources, char** results) const {
  const int64_t number =
      std::upper_bound(first_buffers_.begin(), first_buffers_.end(), index) - first_buffers_.begin() - 1;
  const int64_t place = index - first_buffers_[number];
  const Phase phase = phase_of(number);
  const Triple lengths = lengths_of(phase);
  TapRange taps = taps_->of_phase(phase);
  taps.count /= joined_taps_;

  Triple at;
  const int64_t buffers = first_buffers_[number + 1] - first_buffers_[number];
  const int64_t granules = ceil_div(batch_ * lengths[0] * lengths[1] * lengths[2], granule_);
  int64_t sample = part_start(granules, buffers, place) * granule_;
  const int64_t length = part_start(granules, buffers, place + 1) * granule_ - sample;
  for (int axis = 2; axis >= 0; sample /= lengths[axis--]) at[axis] = sample % lengths[axis];
  int32_t done = 0;
  while (done < length && sample < batch_) {
    const int64_t count = std::min<int64_t>(length - done, lengths[2] - at[2]);
    fill_row(phase, sample, at, count, images, sources, done);
    int64_t pixel = sample;
    for (int axis = 0; axis < 3; ++axis) {
      const AxisRow& row = taps_->axes[axis].row;
      pixel = pixel * row.result_size + at[axis] * row.result_step + phase[axis];
    }
    for (int64_t x = 0; x < count; ++x)
      results[done++] = images.result + (pixel + x * taps_->axes[2].row.result_step) * images.result_bytes;
    at[2] = 0;
    if (++at[1] == lengths[1]) at[1] = 0, ++at[0];
    if (at[0] == lengths[0]) at[0] = 0, ++sample;
  }
  if (done < kBufferPositions) {
    const auto repeat_last = [=](auto* table) {
      std::fill(table + done, table + std::min(done + kTallestTile, kBufferPositions), table[done - 1]);
    };
    repeat_last(results);
    for (int32_t tap = 0; tap < taps.count; ++tap) repeat_last(sources + tap * kBufferPositions);
  }
  return {{done, taps.count, sources, results}, taps.first, place, buffers};
}

void Indirection::fill_row(const Phase& phase, int64_t sample, const Triple& at, int64_t count, const Images& images,
                           const char** table, int64_t place) const {
  const auto taps = [&](int axis) { return taps_->axes[axis].of_phase(phase[axis]); };
  const AxisRow &depth = taps_->axes[0].row, &height = taps_->axes[1].row, &width = taps_->axes[2].row;
  for (const AxisTaps::Tap& z_tap : taps(0)) {
    for (const AxisTaps::Tap& y_tap : taps(1)) {
      const int64_t z = at[0] * depth.source_step + z_tap.offset, y = at[1] * height.source_step + y_tap.offset;
      const bool is_inside = z >= 0 && z < depth.source_size && y >= 0 && y < height.source_size;
      const int64_t row =
          is_inside ? ((sample * depth.source_size + z) * height.source_size + y) * width.source_size : 0;
      const int64_t size = is_inside ? width.source_size : 0;
      const char *start = images.source + row * images.source_bytes, *zeros = images.zeros;
      const int64_t step = width.source_step, bytes = images.source_bytes;
      for (int64_t tap = 0; tap < taps(2).size; tap += joined_taps_, place += kBufferPositions) {
        const int64_t x = at[2] * step + taps(2)[tap].offset;
        const char** sources = table + place;
        const auto is_outside = [&](int64_t i) { return x + i * step < 0 || x + i * step + joined_taps_ > size; };
        const auto padded = [&](int64_t i) -> const char* {
          const int64_t left = x + i * step, from = std::max<int64_t>(left, 0),
                        to = std::min(left + joined_taps_, size);
          if (from >= to) return zeros;
          char* copy = images.edges + (place + i) * joined_taps_ * bytes;
          std::memset(copy, 0, joined_taps_ * bytes);
          std::memcpy(copy + (from - left) * bytes, start + from * bytes, (to - from) * bytes);
          return copy;
        };
        int64_t first = 0, end = count;
        for (; first < end && is_outside(first); ++first) sources[first] = padded(first);
        for (; first < end && is_outside(end - 1); --end) sources[end - 1] = padded(end - 1);
        if (first < end) fill_addresses(start + (x + first * step) * bytes, step * bytes, end - first, sources + first);
      }
    }
  }
}

}  // namespace blocksparse::cpu
