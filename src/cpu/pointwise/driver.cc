// A task takes one strip through one group of results.
#include "cpu/pointwise/driver.h"

#include <cstring>

#include "core/error.h"
#include "cpu/direct/channel_ranges.h"
#include "cpu/pointwise/tiling.h"

namespace blocksparse::cpu {
namespace {

class PointwisePass final : public Pass {
 public:
  PointwisePass(const Request& request, const TaskGrid& tasks)
      : Pass(request, tasks),
        kernels_(request.kernels<PointwiseKernels>()),
        weight_kernels_(request.kernels<WeightKernels>()),
        tiling_(request.tiling<PointwiseTiling>()),
        ranges_(request.tiling<RangeTiling>()),
        taps_(request.taps),
        pixels_(call_.batch * request.image.result_positions()),
        zeros_(grid_.source_channels) {
    const int64_t real = sizeof(float), plane_bytes = kStripVectors * common_.lanes * real;
    int64_t most_results = 0;
    for (int64_t group = 0; group < tasks.groups; ++group) {
      most_results = std::max<int64_t>(most_results, channel_count(ranges_of(group)));
    }
    reserve(
        {tiling_->chunk_channels * plane_bytes, most_results * plane_bytes,
         kStripVectors * common_.lanes * int64_t{sizeof(float*)},
         (tiling_->rows->most_tile_weights + common_.lanes) * real, tiling_->chunks * int64_t{sizeof(float*)}},
        {int64_t(ranges_->ranges.size()), tiling_->first_steps.back() * kStripTileRows * real, false, &kernels_, {}});
  }

 private:
  enum WorkspaceSection { kSourcePlanes, kResultPlanes, kSources, kTileWeights, kCursors };

  std::string describe() const override {
    return join("pointwise convolution: ", tiling_->rows->describe(), "; ", tiling_->chunks, " chunks of sources; ",
                tasks_.splits, " strips");
  }

  bool takes_residual_in_place() const override { return true; }

  Table<ChannelRange> ranges_of(int64_t group) const {
    const int64_t count = ranges_->ranges.size(), first = part_start(count, tasks_.groups, group);
    return table_of(ranges_->ranges).slice(first, part_start(count, tasks_.groups, group + 1) - first);
  }
  static int32_t channel_count(Table<ChannelRange> ranges) {
    return ranges[ranges.size - 1].first_channel + ranges[ranges.size - 1].channel_count - ranges[0].first_channel;
  }
  int64_t index_of(const RowTile* tile) const { return tile - ranges_->rows->tiles.data(); }
  int64_t first_pixel(int64_t strip) const {
    return std::min(part_start(ceil_div(pixels_, common_.lanes), tasks_.splits, strip) * common_.lanes, pixels_);
  }

  void run_task(const Task& task) const override {
    const Table<ChannelRange> ranges = ranges_of(task.group);
    for (int64_t turn = 0; turn < ranges.size; ++turn) {
      const ChannelRange& range = ranges[part_in_turn(task, turn, ranges.size)];
      do_once(task.counters[&range - ranges_->ranges.data()], [&] { pack_weights(task, range); });
    }
    const int64_t first_tile = index_of(ranges[0].tiles.begin());
    const int64_t tiles = index_of(ranges[ranges.size - 1].tiles.end()) - first_tile;
    Strip strip = strip_of(task, ranges, tiles * tiling_->chunks);
    for (int32_t chunk = 0; chunk < tiling_->chunks; ++chunk) {
      const int32_t channel = chunk * tiling_->chunk_channels;
      const int64_t place = tiling_->place(chunk, first_tile), step = tiling_->first_steps[place];
      if (step < tiling_->first_steps[place + tiles]) {
        kernels_.pack(strip, channel, std::min(tiling_->chunk_channels, grid_.source_channels - channel));
      }
      kernels_.multiply(strip, table_of(tiling_->segments).slice(place, tiles), tiling_->offsets.data() + step,
                        reinterpret_cast<float*>(task.weights) + step * kStripTileRows, chunk > 0);
    }
    kernels_.unpack(strip, task.epilogue);
  }

  // What a result pixel reads, in pixels from the start of the source. Negative in the padding.
  int64_t source_of(int64_t pixel) const {
    int64_t source = 0, step = 1;
    for (int axis = 2; axis >= 0; --axis) {
      const AxisTaps& taps = taps_->axes[axis];
      const int64_t at = pixel % taps.row.result_size * taps.row.source_step + taps.taps[0].offset;
      if (at < 0 || at >= taps.row.source_size) return -1;
      source += at * step, step *= taps.row.source_size, pixel /= taps.row.result_size;
    }
    return source + pixel * step;
  }

  Strip strip_of(const Task& task, Table<ChannelRange> ranges, int64_t segments) const {
    const int64_t first = first_pixel(task.split), count = first_pixel(task.split + 1) - first;
    const int64_t vectors = ceil_div(count, common_.lanes), inputs = grid_.source_channels,
                  outputs = grid_.result_channels;
    const auto* images = static_cast<const float*>(task.source);
    const float** sources = in_workspace<const float*>(task, kSources);
    for (int64_t i = 0; i < vectors * common_.lanes; ++i) {
      const int64_t source = i < count ? source_of(first + i) : -1;
      sources[i] = source < 0 ? zeros_.data() : images + source * inputs;
    }

    const auto rows = [&](const void* tensor, int64_t offset, int64_t length, int64_t step) {
      if (!tensor) return Fetch{};
      const int64_t real = sizeof(float), lines = count * ceil_div(length * real, kCacheLine);
      const uintptr_t at = reinterpret_cast<uintptr_t>(tensor) + offset * real;
      return Fetch{at, at + length * real, length * real, step * real, lines, ceil_div(lines, segments)};
    };
    const int32_t channel = ranges[0].first_channel, width = channel_count(ranges);
    const void* residual = task.epilogue.residual == task.result ? nullptr : task.epilogue.residual;
    // A thread's next task is nearly always the next strip. With a stride, this is right up to the end of a row.
    const int64_t next = first + count < pixels_ ? source_of(first + count) : -1;
    return {int32_t(count),
            int32_t(vectors),
            sources,
            in_workspace<float>(task, kSourcePlanes),
            in_workspace<float>(task, kResultPlanes),
            channel,
            width,
            static_cast<float*>(task.result),
            first * outputs,
            outputs,
            rows(task.result, first * outputs + channel, width, outputs),
            rows(residual, first * outputs + channel, width, outputs),
            rows(next < 0 ? nullptr : images, next * inputs, inputs, inputs * taps_->axes[2].row.source_step)};
  }

  // Deals each tile's [feed][row] out to its segments.
  void pack_weights(const Task& task, const ChannelRange& range) const {
    float *packed = in_workspace<float>(task, kTileWeights), **cursors = in_workspace<float*>(task, kCursors);
    for (const RowTile& tile : range.tiles) {
      weight_kernels_.pack(grid_, tile, taps_->taps(), task.operand, packed);
      for (int32_t chunk = 0; chunk < tiling_->chunks; ++chunk) {
        const int64_t step = tiling_->first_steps[tiling_->place(chunk, index_of(&tile))];
        cursors[chunk] = reinterpret_cast<float*>(task.weights) + step * kStripTileRows;
      }
      const float* from = packed;
      for (const int32_t channel : ranges_->rows->feeds_of(tile)) {
        float*& to = cursors[channel / tiling_->chunk_channels];
        for (int32_t row = 0; row < kStripTileRows; ++row) to[row] = row < tile.rows ? from[row] : 0;
        to += kStripTileRows, from += tile.rows;
      }
    }
  }

  const PointwiseKernels& kernels_;
  const WeightKernels& weight_kernels_;
  const std::shared_ptr<const PointwiseTiling> tiling_;
  const std::shared_ptr<const RangeTiling> ranges_;
  const std::shared_ptr<const ImageTaps> taps_;
  const int64_t pixels_;
  const std::vector<float> zeros_;  // a pixel of the padding
};

}  // namespace

std::shared_ptr<const Pass> make_pointwise_pass(const Request& request, const TaskGrid& tasks) {
  return std::make_shared<const PointwisePass>(request, tasks);
}

}  // namespace blocksparse::cpu
