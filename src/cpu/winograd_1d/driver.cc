#include "cpu/winograd_1d/driver.h"

#include "core/error.h"
#include "cpu/direct/driver.h"
#include "cpu/winograd_1d/kernels.h"

namespace blocksparse::cpu {
namespace {

// One tile's weights or sums, on their way to or from the points.
int64_t transform_bytes(const Request& request, const WinogradSize& size) {
  const int64_t weights = request.rows->most_tile_weights * request.image.taps() / size.taps;
  const int64_t sums = request.common.tile_rows * kColumnTileVectors * request.common.lanes;
  return std::max(weights, sums) * size.points() * sizeof(float);
}

class Winograd1dPass final : public DirectPass {
 public:
  Winograd1dPass(const Request& request, BandChoice choice, const WinogradSize& size)
      : DirectPass(request, std::move(choice), transform_bytes(request, size)),
        size_(size),
        image_transforms_(request.kernels<BySize<ImageTransforms>>()[size]),
        weight_transforms_(request.kernels<BySize<WeightTransforms>>()[size]),
        flips_taps_(image_taps_->axes[1].taps[0].offset > image_taps_->axes[1].taps[1].offset) {}

  bool has_transform() const override { return true; }

 private:
  std::string name() const override { return join("1-D Winograd F(", size_.results, ", ", size_.taps, ")"); }

  void transform_sources(const Task& task, const Group& group) const override {
    const int64_t row_size = bands_.axes[2].segments.size() * bands_.shape.box_size;
    const Transform::Rows planes{in_workspace(task, kSources), row_size, source_plane_size_};
    image_transforms_.sources_to_points({planes, planes, group.source_count, row_size, false});
  }

  void transform_gradients(const Task& task, const ChannelRange& range, const Band& band) const override {
    const int64_t length = band.vectors * common_.lanes;
    const Transform::Rows planes{in_workspace(task, kResults), length, result_plane_size_};
    image_transforms_.results_to_points({planes, planes, range.channel_count, length, false});
  }

  // Transformed weights are 2 to 3.3 times a 3x3 filter. Where so few bands use them that they are private, reading
  // them from memory would take longer than transforming them again, so prepared weights are only packed.
  char* weights_to_multiply(const Task& task, int32_t number) const override {
    const ChannelRange& range = tiling_.ranges[number];
    const bool is_private = choice_.has_private_weights;
    char* packed = is_private && task.are_weights_prepared ? DirectPass::weights_to_multiply(task, number) : nullptr;
    char* points = is_private ? private_weights(task) : weights_at(task.weights, range.first_weight, product_taps_);
    const auto transform = [&] {
      for (const RowTile& tile : range.tiles) {
        const int64_t first = tile.first_weight - range.first_weight;
        char* taps = packed ? weights_at(packed, first, filter_taps_) : in_workspace(task, kTransform);
        if (!packed) pack_weights(task, tile, taps);
        weight_transforms_.weights_to_points(
            weight_transform(tile, taps, weights_at(points, first, product_taps_), false));
      }
    };
    is_private ? transform() : do_once(task.counters[number], transform);
    return points;
  }

  // A tile's sums at all points stay in the first-level cache until they are transformed back.
  void multiply(const Task& task, const Product& whole, const RowTile& tile) const override {
    static constexpr int32_t kRowNumbers[kPartRows] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int64_t length = whole.vectors * common_.lanes;
    float* sums = in_workspace<float>(task, kTransform);
    RowTile renumbered = tile;
    renumbered.results = kRowNumbers;
    Product product = whole;
    product.first_channel = 0;
    product.result_plane_size = length;
    product.results = sums;
    for (const TapRange& point : product_taps_.phases) {
      product.taps = point;
      product_kernels_.multiply(product, renumbered);
      product.results = static_cast<float*>(product.results) + tile.rows * length;
    }
    for (int32_t row = 0; row < tile.rows; ++row) {
      float* plane =
          static_cast<float*>(whole.results) + (tile.results[row] - whole.first_channel) * result_plane_size_;
      image_transforms_.points_to_results(
          {{sums + row * length, tile.rows * length, 0}, {plane, result_row_size_, 0}, 1, length, false}, task.canary);
    }
  }

  void correlate(const Task& task, const Product& whole, const RowTile& tile) const override {
    Product product = whole;
    product.weights = in_workspace(task, kTransform);
    product.add = false;
    for (const TapRange& point : product_taps_.phases) {
      product.taps = point;
      DirectPass::correlate(task, product, tile);
      product.results = static_cast<float*>(product.results) + whole.vectors * common_.lanes;
    }
    weight_transforms_.points_to_weights(weight_transform(tile, whole.weights, product.weights, whole.add));
  }

  // From a tile's weights in the order of the filter to those at the points, or back for the filter gradient.
  Transform weight_transform(const RowTile& tile, void* of_taps, void* of_points, bool add) const {
    const int64_t length = bands_.image[2].taps.size() * tile.rows, parts = bands_.image[0].taps.size() * tile.feeds;
    const Transform::Rows taps{static_cast<float*>(of_taps) + (flips_taps_ ? size_.taps - 1 : 0) * length,
                               flips_taps_ ? -length : length, size_.taps * length};
    const Transform::Rows points{of_points, parts * length, length};
    return call_.pass == BS_UPDAT ? Transform{points, taps, parts, length, add}
                                  : Transform{taps, points, parts, length, add};
  }

  const WinogradSize& size_;
  const ImageTransforms& image_transforms_;
  const WeightTransforms& weight_transforms_;
  const bool flips_taps_;
};

}  // namespace

std::shared_ptr<const Pass> make_winograd_1d_pass(const Request& request, BandChoice choice, const WinogradSize& size) {
  return std::make_shared<const Winograd1dPass>(request, std::move(choice), size);
}

}  // namespace blocksparse::cpu
