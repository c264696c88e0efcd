#include "cpu/indirect/sliding.h"

namespace blocksparse::cpu {

Sliding::Sliding(const Request& request, const IndirectTiling& tiling)
    : taps_(request.taps), batch_(request.call.batch), channels_(request.grid.source_channels) {
  if (!tiling.is_diagonal || tiling.tiles[0].feeds > 1) return;
  if (request.call.pass == BS_UPDAT || request.image.phase_count() > 1) return;
  const AxisTaps& width = taps_->axes[2];
  const int64_t taps = width.taps.size();
  if ((taps != 3 && taps != 5 && taps != 7) || width.row.source_step > 2) return;
  if (std::abs(width.taps.back().offset - width.taps.front().offset) != taps - 1) return;
  kernel_ = request.kernels<SlidingKernels>().slide[taps / 2 - 1][width.row.source_step - 1];
}

void Sliding::run(const Task& task, int64_t splits, Table<VectorTile> tiles, FilterRow* rows) const {
  const auto& [depth, height, width] = taps_->axes;
  const int32_t row_taps = width.taps.size();
  const bool is_flipped = width.taps.front().offset > width.taps.back().offset;
  SlidingRow job{};
  job.source = task.source, job.result = task.result, job.epilogue = &task.epilogue;
  job.tiles = tiles, job.weights = reinterpret_cast<const float*>(task.weights);
  job.live_taps = taps_->taps().live.size, job.tap_step = is_flipped ? -1 : 1;
  job.channels = channels_, job.columns = width.row.source_size;

  const int64_t length = width.row.result_size,
                total = batch_ * depth.row.result_size * height.row.result_size * length;
  // Parts are whole rows, unless there are too few, as in a long sequence.
  const int64_t granule = total / length >= splits ? length : 1;
  const int64_t end = part_start(total / granule, splits, task.split + 1) * granule;
  for (int64_t first = part_start(total / granule, splits, task.split) * granule; first < end; first += job.positions) {
    const int64_t x = first % length, y = first / length % height.row.result_size;
    const int64_t plane = first / length / height.row.result_size, z = plane % depth.row.result_size;
    int32_t count = 0, tap = is_flipped ? row_taps - 1 : 0;
    for (const AxisTaps::Tap& z_tap : depth.taps) {
      for (const AxisTaps::Tap& y_tap : height.taps) {
        const int64_t from_z = z * depth.row.source_step + z_tap.offset;
        const int64_t from_y = y * height.row.source_step + y_tap.offset;
        if (from_z >= 0 && from_z < depth.row.source_size && from_y >= 0 && from_y < height.row.source_size) {
          const int64_t from_plane = plane / depth.row.result_size * depth.row.source_size + from_z;
          rows[count++] = {(from_plane * height.row.source_size + from_y) * job.columns * channels_, tap};
        }
        tap += row_taps;
      }
    }
    job.rows = {rows, count};
    job.positions = std::min(length - x, end - first);
    job.first_column = x * width.row.source_step + (is_flipped ? width.taps.back() : width.taps.front()).offset;
    job.result_offset = first * channels_;
    kernel_(job);
  }
}

}  // namespace blocksparse::cpu
