// The forward pass, and the input gradient, which is the same on the transposed tables. Each channel range goes through
// the band one column tile at a time, so that its sums are still in the first-level cache when they are stored.
#include <cmath>

#include "cpu/direct/driver.h"

namespace blocksparse::cpu {
namespace {

// Over the pace that would just do, since the end of each stretch wastes some steps.
constexpr double kLookaheadPace = 1.5;

int64_t column_tile_count(const Band& band) { return ceil_div(band.vectors, kColumnTileVectors); }

// In vectors. Column tiles are full, except that a last one of one vector takes half of the one before.
int64_t column_tile_start(const Band& band, int64_t index) {
  const int64_t start = index * kColumnTileVectors;
  if (start >= band.vectors) return band.vectors;
  return index > 0 && band.vectors - start == 1 ? start - kColumnTileVectors / 2 : start;
}

}  // namespace

void DirectPass::convolve(const Task& task, const Group& group) const {
  const Band band = bands_[task.split];
  if (!task.is_set_up) pack_sources(task, band, group);
  const auto range_in = [&](int32_t turn) { return group.first_range + part_in_turn(task, turn, group.range_count); };
  const auto first_turn = [&](int64_t slice) { return slice * group.range_count / tasks_.slices; };
  Lookahead& lookahead = *in_workspace<Lookahead>(task, kLookahead);
  Phase phase;
  for (phase[0] = 0; phase[0] < bands_.image[0].row.result_step; ++phase[0]) {
    for (phase[1] = 0; phase[1] < bands_.image[1].row.result_step; phase[1] += choice_.transform.results) {
      for (phase[2] = 0; phase[2] < bands_.image[2].row.result_step; ++phase[2]) {
        if (!task.is_set_up) {  // a task of several phases has one slice
          map_column_tiles(task, band, phase);
          lookahead = looks_ahead_ ? plan_lookahead(task, band, group) : Lookahead{};
        }
        const TapRange taps = bands_.taps->of_phase(phase);
        for (int32_t turn = first_turn(task.slice); turn < first_turn(task.slice + 1); ++turn) {
          convolve_range(task, band, taps, range_in(turn), range_in(turn + 1), lookahead);
        }
      }
    }
  }
}

// Fills in a PixelMap for each [column tile][row of the transform's results].
void DirectPass::map_column_tiles(const Task& task, const Band& band, Phase phase) const {
  const int64_t rows = choice_.transform.results;
  Piece* pieces = in_workspace<Piece>(task, kPieces);
  for (int32_t row = 0; row < rows; ++row, ++phase[1]) {
    int64_t* offsets = in_workspace<int64_t>(task, kOffsets) + row * band.vectors * common_.lanes;
    bands_.map_results(band, phase, result_strides_, offsets);
    for (int64_t index = 0; index < column_tile_count(band); ++index) {
      const int64_t first = column_tile_start(band, index), vectors = column_tile_start(band, index + 1) - first;
      PixelMap& map = in_workspace<PixelMap>(task, kColumnTiles)[index * rows + row];
      map = pixel_map(offsets + first * common_.lanes, vectors, false, false, pieces);
      pieces += map.piece_count;
    }
  }
}

// After map_column_tiles. A thread's next task is nearly always the next band.
Lookahead DirectPass::plan_lookahead(const Task& task, const Band& band, const Group& group) const {
  Stretch *const first = in_workspace<Stretch>(task, kStretches), *end = first;
  const int64_t element = element_bytes(call_.dtype), rows = choice_.transform.results;
  const void* const tensors[] = {task.result, task.epilogue.residual == task.result ? nullptr : task.epilogue.residual};
  for (const PixelMap& map :
       Table<PixelMap>{in_workspace<PixelMap>(task, kColumnTiles), column_tile_count(band) * rows}) {
    for (const void* tensor : tensors) {
      if (tensor)
        end = list_stretches(tensor, map.offsets, map.vectors * common_.lanes, grid_.result_channels, element, end);
    }
  }
  if (task.split + 1 < tasks_.splits) {
    const int64_t pixels = bands_.shape.boxes * bands_.shape.box_size;
    int64_t* offsets = in_workspace<int64_t>(task, kOffsets) + pixels;
    bands_.map_sources(bands_[task.split + 1], source_strides_, offsets);
    end = list_stretches(task.source, offsets, pixels, grid_.source_channels, element, end);
  }
  double bytes = 0;
  for (const Stretch* stretch = first; stretch != end; ++stretch) bytes += stretch->bytes;
  // A step has the products of a full tile, which is three vectors wide.
  const double steps = double(group.weight_count) * product_taps_.live.size * band.vectors / (3 * common_.tile_rows);
  return {first, end, int64_t(std::min<double>(std::ceil(kLookaheadPace * bytes / std::max(steps, 1.0)), kCacheLine))};
}

void DirectPass::convolve_range(const Task& task, const Band& band, TapRange taps, int32_t number, int32_t next_number,
                                Lookahead& lookahead) const {
  const ChannelRange &range = tiling_.ranges[number], &next_range = tiling_.ranges[next_number];
  const int64_t rows = choice_.transform.results, count = column_tile_count(band), real = common_.real_bytes;
  const PixelMap* all_maps = in_workspace<PixelMap>(task, kColumnTiles);
  const char *sources = in_workspace(task, kSources), *results = in_workspace(task, kResults);
  char* weights = weights_to_multiply(task, number);
  Product product = product_for(task, range);
  product.taps = taps;
  product.lookahead = &lookahead;
  for (int64_t index = 0; index < count; ++index) {
    const PixelMap* maps = all_maps + index * rows;
    const bool is_last = index == count - 1;
    product.vectors = maps->vectors;
    product.can_fold_last = is_last && can_fold_last(band.pixels, common_);
    product.sources = sources + column_tile_start(band, index) * common_.lanes * real;
    for (const RowTile& tile : range.tiles) {
      product.weights = weights_at(weights, tile.first_weight - range.first_weight, product_taps_);
      multiply(task, product, tile);
    }

    const PixelMap* next_maps = is_last ? all_maps : maps + rows;
    for (int32_t row = 0; row < rows; ++row) {
      image_kernels_.unpack[call_.layout]({task.result, maps[row], range.first_channel, range.channel_count,
                                           results + row * result_row_size_ * real, result_plane_size_, task.epilogue,
                                           next_maps[row], (is_last ? next_range : range).first_channel});
    }
  }
}

void DirectPass::multiply(const Task&, const Product& product, const RowTile& tile) const {
  product_kernels_.multiply(product, tile);
}

char* DirectPass::weights_to_multiply(const Task& task, int32_t number) const {
  const ChannelRange& range = tiling_.ranges[number];
  if (has_private_weights(task)) {
    pack_weights(task, range, private_weights(task));
    return private_weights(task);
  }
  char* weights = weights_at(task.weights, range.first_weight, filter_taps_);
  do_once(task.counters[number], [&] { pack_weights(task, range, weights); });
  return weights;
}

void DirectPass::pack_weights(const Task& task, const RowTile& tile, char* to) const {
  weight_kernels_.pack(grid_, tile, filter_taps_, task.operand, to);
}

void DirectPass::pack_weights(const Task& task, const ChannelRange& range, char* to) const {
  for (const RowTile& tile : range.tiles) {
    pack_weights(task, tile, weights_at(to, tile.first_weight - range.first_weight, filter_taps_));
  }
}

}  // namespace blocksparse::cpu
