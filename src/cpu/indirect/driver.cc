// A task takes a run of tiles through a run of indirection buffers.
#include "cpu/indirect/driver.h"

#include <cstring>
#include <numeric>

#include "cpu/common/costs.h"
#include "cpu/indirect/sliding.h"

namespace blocksparse::cpu {
namespace {

// Diagonal tiles whose weights fit the first-level cache together take each few positions in turn, which streams the
// images.
constexpr int64_t kStreamedWeightBytes = 20 << 10;
// Past this, a task uses under half of what it would fetch ahead.
constexpr double kMostBytesPerProduct = 8;
constexpr int64_t kBuffersBeforeGroup = 4;

class IndirectPass final : public Pass {
 public:
  IndirectPass(const Request& request, std::shared_ptr<const IndirectTiling> tiling, const Indirection& indirection,
               const TaskGrid& tasks)
      : Pass(request, tasks),
        wide_(request.kernels<WideKernels>()),
        runs_(request.kernels<RunKernels>()),
        diagonal_(request.kernels<DiagonalKernels>()),
        tiling_(std::move(tiling)),
        tiles_(table_of(tiling_->tiles)),
        indirection_(indirection),
        sliding_(request, *tiling_),
        image_taps_(request.taps),
        taps_(image_taps_->taps()),
        source_bytes_(grid_.source_channels * element_bytes(call_.dtype)),
        result_bytes_(grid_.result_channels * element_bytes(call_.dtype)),
        all_source_bytes_(double(call_.batch) * request.image.source_positions() * source_bytes_),
        all_result_bytes_(double(call_.batch) * request.image.result_positions() * result_bytes_) {
    for (int32_t pair : tiling_->pairs) first_taps_.push_back(pair * taps_.filter_count);
    tap_places_.assign(taps_.filter_count, -1);
    for (int32_t place = 0; place < taps_.live.size; ++place) tap_places_[taps_.live[place]] = place;
    if (indirection_.joined_taps() > 1) {
      joined_feeds_.resize(indirection_.joined_taps() * grid_.source_channels);
      std::iota(joined_feeds_.begin(), joined_feeds_.end(), 0);
      joined_tiles_ = tiling_->tiles;
      for (VectorTile& tile : joined_tiles_)
        tile.feeds = joined_feeds_.size(), tile.feed_channels = joined_feeds_.data();
    }
    constexpr int64_t kTableBytes = kBufferPositions * sizeof(char*), kReal = sizeof(float);
    reserve({(taps_.live.size + kSpareTaps) * kTableBytes, kTableBytes, indirection_.joined_taps() * source_bytes_,
             kBufferPositions * (kTileChannels + kPackedRow) * kReal,
             joined_tiles_.empty() ? 0 : taps_.live.size * kBufferPositions * source_bytes_},
            {tiles_.size, tiling_->weight_count * taps_.live.size * kReal, false, &wide_, {image_taps_->hash()}});
  }

 private:
  enum WorkspaceSection { kSourceTable, kResultTable, kZeros, kGradients, kEdges };

  std::string describe() const override {
    if (sliding_) return join("indirect convolution: ", tiling_->describe(), "; sliding along rows");
    return join("indirect convolution: ", tiling_->describe(), "; ", indirection_.buffer_count(),
                " indirection buffers of ", kBufferPositions, " positions",
                joined_tiles_.empty() ? "" : ", with joined taps");
  }

  bool takes_residual_in_place() const override { return !tiling_->has_overlap(); }

  // Tiles that overlap stay together, so that each result has one writer.
  int64_t first_tile(int64_t group) const {
    return group == tasks_.groups ? tiles_.size
                                  : part_start(tiles_.size - tiling_->has_overlap(), tasks_.groups, group);
  }

  void run_task(const Task& task) const override {
    const int64_t first = first_tile(task.group), count = first_tile(task.group + 1) - first;
    if (call_.pass == BS_UPDAT) {
      run_products(task, first, count);
      return finish_gradient(task, tiles_.slice(first, count));
    }
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t tile = first + part_in_turn(task, turn, count);
      do_once(task.counters[tile], [&] { pack_weights(task, tiles_[tile]); });
    }
    if (!sliding_) return run_products(task, first, count);
    sliding_.run(task, tasks_.splits, tiles_.slice(first, count), in_workspace<FilterRow>(task, kSourceTable));
  }

  decltype(IndirectProducts::multiply) choose_kernel() const {
    const IndirectProducts& products = tiling_->is_diagonal ? diagonal_.products : wide_.products;
    if (call_.pass == BS_UPDAT) return products.correlate;
    if (tiling_->run) return tiling_->run == kColours ? runs_.multiply_colours : runs_.multiply;
    return tiling_->fold > 1 ? wide_.multiply_folded : products.multiply;
  }

  void run_products(const Task& task, int64_t first, int64_t count) const {
    const Table<VectorTile> tiles = (joined_tiles_.empty() ? tiles_ : table_of(joined_tiles_)).slice(first, count);
    const bool is_updat = call_.pass == BS_UPDAT, is_diagonal = tiling_->is_diagonal;
    char* zeros =
        static_cast<char*>(std::memset(in_workspace(task, kZeros), 0, indirection_.joined_taps() * source_bytes_));
    const Indirection::Images images{static_cast<const char*>(task.source),
                                     zeros,
                                     static_cast<char*>(is_updat ? const_cast<void*>(task.operand) : task.result),
                                     source_bytes_,
                                     result_bytes_,
                                     in_workspace(task, kEdges)};
    const char** sources = in_workspace<const char*>(task, kSourceTable);
    if (is_updat) std::fill_n(sources + taps_.live.size * kBufferPositions, kSpareTaps * kBufferPositions, zeros);

    const auto kernel = choose_kernel();
    const int64_t tile_bytes = tiling_->weights_of(tiles[0]) * taps_.live.size * sizeof(float);
    const int64_t together =
        is_diagonal ? std::max<int64_t>(kStreamedWeightBytes / std::max<int64_t>(tile_bytes, 1), 1) : tiles.size;
    int64_t feeds = 0;
    for (const VectorTile& tile : tiles) feeds += tile.feeds;

    Lookahead lookahead[2]{};
    IndirectProduct job{};
    job.weights = reinterpret_cast<float*>(partial_sum(task, is_updat ? task.split : 0));
    job.live_taps = taps_.live.size;
    job.epilogue = &task.epilogue;
    job.result = task.result;
    job.lead = !is_diagonal              ? int64_t{grid_.result_channels} * image_taps_->axes[2].row.result_step
               : together >= tiles_.size ? 12 * grid_.result_channels
                                         : together * common_.lanes;
    job.source_lead = int64_t{grid_.source_channels} * image_taps_->axes[2].row.source_step;
    job.gradients = in_workspace<float>(task, kGradients);
    job.lookahead = lookahead;

    const int64_t end = part_start(indirection_.buffer_count(), tasks_.splits, task.split + 1);
    for (int64_t index = part_start(indirection_.buffer_count(), tasks_.splits, task.split); index < end; ++index) {
      const auto filled = indirection_.fill(index, images, sources, in_workspace<char*>(task, kResultTable));
      job.buffer = filled.buffer;
      job.first_tap = filled.first_tap;
      job.newest_tap = grid_.forward ? std::max(job.buffer.taps - 1, 0) : 0;
      const int64_t steps = job.buffer.taps * feeds * job.buffer.positions;
      if (is_updat) {
        lookahead[0] = next_pixels(images.source, all_source_bytes_, filled, steps);
        lookahead[1] = next_pixels(images.result, all_result_bytes_, filled, steps);
      } else if (tiling_->run == kRunFeeds && job.buffer.taps == 1) {
        lookahead[0] = next_weights(task, end - index, steps);
      } else if (!is_diagonal) {
        lookahead[0] = look_past(task, index, filled, steps);
      }
      for (int64_t tile = 0; tile < tiles.size; tile += together) {
        job.tiles = tiles.slice(tile, std::min(together, tiles.size - tile));
        kernel(job);
      }
      job.add = true;
    }
  }

  static Lookahead spread_over(int64_t products, uintptr_t at, double bytes) {
    const double bytes_per_product = bytes / std::max<int64_t>(products, 1);
    return {at, bytes_per_product <= kMostBytesPerProduct ? float(bytes_per_product) : 0};
  }

  // Each phase sweeps the tensors once, so its next buffer lies about one buffer's fraction of them further on.
  static Lookahead next_pixels(const void* tensor, double bytes, const Indirection::Filled& filled, int64_t products) {
    const double span = bytes / filled.count;
    return spread_over(products, reinterpret_cast<uintptr_t>(tensor) + uintptr_t(span * (filled.place + 1)), span);
  }

  // A thread's next task is nearly always the next in order. If that has other weights, the last few buffers fetch
  // them.
  Lookahead next_weights(const Task& task, int64_t buffers_left, int64_t products) const {
    const int64_t buffers = std::min(indirection_.buffer_count() / tasks_.splits, kBuffersBeforeGroup);
    const bool is_group_done = tasks_.is_in_order_of_splits || task.split + 1 == tasks_.splits;
    if (tasks_.groups == 1 || !is_group_done || buffers_left > buffers)
      return {reinterpret_cast<uintptr_t>(task.weights), 0};
    const double span = double(tiling_->weight_count) * taps_.live.size * sizeof(float) / tasks_.groups / buffers;
    const float* next = weights_of(task, tiles_[first_tile((task.group + 1) % tasks_.groups)]);
    return spread_over(products, reinterpret_cast<uintptr_t>(next) + uintptr_t(span * (buffers - buffers_left)), span);
  }

  // Where the weights are the larger, they are what comes from memory.
  Lookahead look_past(const Task& task, int64_t index, const Indirection::Filled& filled, int64_t products) const {
    const double weight_bytes = tiling_->weight_count * taps_.live.size * sizeof(float);
    if (weight_bytes > all_source_bytes_ && task.group + 1 < tasks_.groups) {
      const double span = weight_bytes / tasks_.groups / indirection_.buffer_count();
      const float* next = weights_of(task, tiles_[first_tile(task.group + 1)]);
      return spread_over(products, reinterpret_cast<uintptr_t>(next) + uintptr_t(span * index), span);
    }
    // Runs fetch their own pixels' next lines, so they can do without what would push those out of the cache.
    if (tiling_->run && all_source_bytes_ / filled.count > kCacheFraction * cache_bytes()) {
      return {reinterpret_cast<uintptr_t>(task.weights), 0};
    }
    const bool of_results = filled.count == indirection_.buffer_count() && all_result_bytes_ > all_source_bytes_;
    return of_results ? next_pixels(task.result, all_result_bytes_, filled, products)
                      : next_pixels(task.source, all_source_bytes_, filled, products);
  }

  float* weights_of(const Task& task, const VectorTile& tile) const {
    return reinterpret_cast<float*>(task.weights) + tile.first_weight * taps_.live.size;
  }

  TileWeights wide_weights(const Task& task, const VectorTile& tile, const void* filter) const {
    const int64_t row = tiling_->vectors_of(tile) * common_.lanes;
    return {grid_, tile,          table_of(tap_places_),  taps_.live.size,          tile.feeds * row,
            row,   common_.lanes, weights_of(task, tile), const_cast<void*>(filter)};
  }

  void pack_weights(const Task& task, const VectorTile& tile) const {
    if (!tiling_->is_diagonal) {
      common_.pack_tile_weights(wide_weights(task, tile, task.operand));
      if (tiling_->has_dot_products) wide_.pair_weights(wide_weights(task, tile, task.operand));
      if (tiling_->fold > 1) wide_.fold_weights(wide_weights(task, tile, task.operand));
      return;
    }
    const int64_t count = tiling_->weights_of(tile);
    for (int64_t place = 0; place < taps_.live.size; ++place) {
      diagonal_.gather(task.operand, &first_taps_[tile.first_weight], taps_.live[place],
                       weights_of(task, tile) + place * count, count);
    }
  }

  // One task finishes a whole group, since tiles that overlap have weights in common.
  void finish_gradient(const Task& task, Table<VectorTile> tiles) const {
    const VectorTile& last = tiles[tiles.size - 1];
    const int64_t first = tiles[0].first_weight, count = last.first_weight + tiling_->weights_of(last) - first;
    if (!reduce_partial_sums(task, task.group, first * taps_.live.size, count * taps_.live.size)) return;
    for (const VectorTile& tile : tiles) {
      tiling_->is_diagonal ? scatter_gradient(task, tile)
                           : common_.unpack_tile_weights(wide_weights(task, tile, task.result));
    }
  }

  void scatter_gradient(const Task& task, const VectorTile& tile) const {
    const int64_t count = tiling_->weights_of(tile);
    float* zeros = in_workspace<float>(task, kGradients);  // for the taps that are not live
    std::fill_n(zeros, count, 0.0f);
    for (int32_t tap = 0; tap < taps_.filter_count; ++tap) {
      const float* sums = tap_places_[tap] < 0 ? zeros : weights_of(task, tile) + tap_places_[tap] * count;
      diagonal_.scatter(sums, &first_taps_[tile.first_weight], tap, task.result, count);
    }
  }

  const WideKernels& wide_;
  const RunKernels& runs_;
  const DiagonalKernels& diagonal_;
  const std::shared_ptr<const IndirectTiling> tiling_;
  const Table<VectorTile> tiles_;
  const Indirection indirection_;
  const Sliding sliding_;
  const std::shared_ptr<const ImageTaps> image_taps_;
  const Taps taps_;
  const int64_t source_bytes_, result_bytes_;  // of a pixel
  const double all_source_bytes_, all_result_bytes_;
  std::vector<int32_t> tap_places_;  // of the filter's taps among the live ones, or -1
  std::vector<int32_t> first_taps_;  // of the diagonal tiles' pairs, in the filter
  // With joined taps, the tiles as the products see them. Their weights lie as they would without.
  std::vector<VectorTile> joined_tiles_;
  std::vector<int32_t> joined_feeds_;
};

}  // namespace

std::shared_ptr<const Pass> make_indirect_pass(const Request& request, std::shared_ptr<const IndirectTiling> tiling,
                                               const Indirection& indirection, const TaskGrid& tasks) {
  return std::make_shared<const IndirectPass>(request, std::move(tiling), indirection, tasks);
}

}  // namespace blocksparse::cpu
