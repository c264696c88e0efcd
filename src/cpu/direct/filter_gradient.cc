// The filter gradient: dot products along the pixels of a band, between packed inputs and packed output gradients.
#include "cpu/direct/driver.h"

namespace blocksparse::cpu {

void DirectPass::filter_gradient(const Task& task, const Group& group) const {
  const int64_t first = part_start(bands_.count(), tasks_.splits, task.split);
  const int64_t end = part_start(bands_.count(), tasks_.splits, task.split + 1);
  for (int64_t index = first; index < end; ++index) {
    const Band band = bands_[index];
    pack_sources(task, band, group);
    const PixelMap map = map_gradients(task, band);
    for (int32_t number = group.first_range; number < group.first_range + group.range_count; ++number) {
      const ChannelRange& range = tiling_.ranges[number];
      Product product = product_for(task, range);
      image_kernels_.pack[call_.layout](
          {task.operand, map, table_of(range.results), product.results, result_plane_size_});
      transform_gradients(task, range, band);
      product.vectors = band.vectors;
      product.add = index > first;
      char* sums = sums_of(task, range, task.split);
      for (const RowTile& tile : range.tiles) {
        product.weights = weights_at(sums, tile.first_weight - range.first_weight, filter_taps_);
        correlate(task, product, tile);
      }
      if (index == end - 1) finish_gradient(task, number);
    }
  }
}

// The rows of a transform's results lie end to end.
PixelMap DirectPass::map_gradients(const Task& task, const Band& band) const {
  int64_t* offsets = in_workspace<int64_t>(task, kOffsets);
  const int32_t rows = choice_.transform.results;
  for (int32_t row = 0; row < rows; ++row) {
    bands_.map_results(band, {0, row, 0}, result_strides_, offsets + row * band.vectors * common_.lanes);
  }
  return pixel_map(offsets, rows * band.vectors, false, true, in_workspace<Piece>(task, kPieces));
}

char* DirectPass::sums_of(const Task& task, const ChannelRange& range, int64_t split) const {
  if (has_private_weights(task)) return private_weights(task);
  return weights_at(partial_sum(task, split), range.first_weight, filter_taps_);
}

void DirectPass::correlate(const Task&, const Product& whole, const RowTile& tile) const {
  Product product = whole;
  const int64_t parts = ceil_div(whole.vectors, correlated_vectors(common_));
  for (int64_t part = 0; part < parts; ++part, product.add = true) {
    const int64_t first = part_start(whole.vectors, parts, part), skip = first * common_.lanes * common_.real_bytes;
    product.vectors = part_start(whole.vectors, parts, part + 1) - first;
    product.sources = static_cast<const char*>(whole.sources) + skip;
    product.results = static_cast<char*>(whole.results) + skip;
    product_kernels_.correlate(product, tile);
  }
}

void DirectPass::finish_gradient(const Task& task, int32_t number) const {
  const ChannelRange& range = tiling_.ranges[number];
  const int64_t taps = filter_taps_.live.size;
  if (!reduce_partial_sums(task, number, range.first_weight * taps, range.weight_count * taps)) return;
  char* sums = sums_of(task, range, 0);
  if (choice_.transform) common_.show_to_canary(reinterpret_cast<float*>(sums), range.weight_count * taps, task.canary);
  for (const RowTile& tile : range.tiles) {
    const char* own = weights_at(sums, tile.first_weight - range.first_weight, filter_taps_);
    for (const UpdatItem& span : tiling_.updat_spans[tile.item]) {
      weight_kernels_.unpack(grid_, tile, span, filter_taps_, own, task.result);
    }
  }
}

}  // namespace blocksparse::cpu
