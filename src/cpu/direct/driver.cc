// What the three passes of direct convolution share.
#include "cpu/direct/driver.h"

#include "core/error.h"

namespace blocksparse::cpu {
namespace {

TensorStrides strides_of(const Request& request, int64_t channels, int32_t AxisRow::* size) {
  const Table<AxisRow> axes = request.image.axes;
  return {request.call.layout == BS_CHANNELS_LAST, channels, {axes[0].*size, axes[1].*size, axes[2].*size}};
}

}  // namespace

std::optional<Offer> offer_direct(const Request& request) {
  const auto search = std::make_shared<const BandSearch>(request, request.taps->axes);
  if (!search->is_found()) return {};
  return Offer{search->total_cycles(),
               [&request, search] { return std::make_shared<const DirectPass>(request, search->choose()); }};
}

DirectPass::DirectPass(const Request& request, BandChoice choice, int64_t transform_bytes)
    : Pass(request, choice.tasks),
      choice_(std::move(choice)),
      bands_(choice_.bands),
      tiling_(*choice_.tiling),
      image_taps_(request.taps),
      filter_taps_(image_taps_->taps()),
      product_taps_(bands_.taps->taps()),
      source_plane_size_(plane_size_for(bands_.shape.boxes * bands_.shape.box_size, common_)),
      result_row_size_((call_.pass == BS_UPDAT ? bands_.shape.result_vectors : kColumnTileVectors) * common_.lanes),
      result_plane_size_(plane_size_for(
          result_row_size_ * (call_.pass == BS_UPDAT ? choice_.transform.points : choice_.transform.results), common_)),
      product_kernels_(request.kernels<ProductKernels>()),
      looks_ahead_(is_one_sweep(request) && call_.layout == BS_CHANNELS_LAST && tasks_.groups == 1),
      image_kernels_(request.kernels<ImageKernels>()),
      weight_kernels_(request.kernels<WeightKernels>()),
      source_strides_(strides_of(request, grid_.source_channels, &AxisRow::source_size)),
      result_strides_(strides_of(request, grid_.result_channels, &AxisRow::result_size)) {
  fill_source_offsets();

  const int64_t real = common_.real_bytes, pixels = std::max<int64_t>(bands_.shape.boxes, 1) * bands_.shape.box_size;
  const bool is_updat = call_.pass == BS_UPDAT, is_private = choice_.has_private_weights;
  const int64_t private_taps = (is_updat ? filter_taps_ : product_taps_).live.size;
  // Weights that all tasks read are kept transformed. Those that few tasks read, and gradients, are not.
  const HeightTransform kept = is_updat || is_private ? HeightTransform{} : choice_.transform;
  reserve(
      {
          std::max<int64_t>(choice_.grouping->most_sources, 1) * source_plane_size_ * real,
          tiling_.widest_range * result_plane_size_ * real,
          is_private ? tiling_.most_range_weights * private_taps * real : 0,
          transform_bytes,
          ((1 + looks_ahead_) * pixels + kColumnTileVectors * common_.lanes) *
              int64_t{sizeof(int64_t)},  // prefetches look a tile ahead
          call_.layout == BS_CHANNELS_FIRST ? pixels * int64_t{sizeof(Piece)} : 0,
          bands_.shape.result_vectors * choice_.transform.results * int64_t{sizeof(PixelMap)},
          looks_ahead_ ? 3 * pixels * int64_t{sizeof(Stretch)} : 0,  // of results, residuals and sources
          sizeof(Lookahead),
      },
      {int64_t(tiling_.ranges.size()),
       tiling_.rows->weight_count * (kept ? product_taps_ : filter_taps_).live.size * real,
       is_private,
       &weight_kernels_,
       {image_taps_->hash(), kept.results, kept.points, kept ? bands_.image[2].row.filter_size : 0}});
}

void DirectPass::fill_source_offsets() {
  source_offsets_.resize(tiling_.rows->feed_channels.size() * product_taps_.live.size);
  std::vector<int32_t> plane_of(grid_.source_channels);
  for (const Group& group : choice_.grouping->groups) {
    int32_t plane = 0;
    for (const ChannelWindow& window : group.sources) {
      for (uint32_t mask = window.mask; mask; mask &= mask - 1) {
        plane_of[window.first_channel + __builtin_ctz(mask)] = plane++;
      }
    }
    for (const ChannelRange& range : table_of(tiling_.ranges).slice(group.first_range, group.range_count)) {
      for (const RowTile& tile : range.tiles) {
        if (!starts_part(tile)) continue;
        int32_t* offset = source_offsets_.data() + tile.first_feed * product_taps_.live.size;
        for (const TapRange& phase : product_taps_.phases) {
          for (int32_t channel : tiling_.rows->feeds_of(tile)) {
            for (int64_t pixel : table_of(bands_.tap_pixels).slice(phase.first, phase.count)) {
              *offset++ = plane_of[channel] * source_plane_size_ + pixel;
            }
          }
        }
      }
    }
  }
}

void DirectPass::run_task(const Task& task) const {
  const Group& group = choice_.grouping->groups[task.group];
  call_.pass == BS_UPDAT ? filter_gradient(task, group) : convolve(task, group);
}

PixelMap DirectPass::pixel_map(const int64_t* offsets, int64_t vectors, bool of_sources, bool cover_padding,
                               Piece* pieces) const {
  const AxisRow& row = bands_.image[2].row;
  PixelMap map{offsets,
               static_cast<int32_t>(vectors),
               pieces,
               0,
               of_sources ? row.source_step : row.result_step,
               (of_sources ? source_strides_ : result_strides_).channel};
  if (call_.layout == BS_CHANNELS_FIRST) {
    map.piece_count = cut_pieces(offsets, vectors * common_.lanes, map.step, common_.lanes, cover_padding, pieces);
  }
  return map;
}

void DirectPass::pack_sources(const Task& task, const Band& band, const Group& group) const {
  int64_t* offsets = in_workspace<int64_t>(task, kOffsets);
  bands_.map_sources(band, source_strides_, offsets);
  const int64_t vectors = bands_.shape.boxes * bands_.shape.box_size / common_.lanes;
  image_kernels_.pack[call_.layout]({task.source,
                                     pixel_map(offsets, vectors, true, true, in_workspace<Piece>(task, kPieces)),
                                     table_of(group.sources), in_workspace(task, kSources), source_plane_size_});
  transform_sources(task, group);
}

Product DirectPass::product_for(const Task& task, const ChannelRange& range) const {
  Product product{};
  product.live_taps = product.taps.count = product_taps_.live.size;
  product.sources = in_workspace(task, kSources);
  product.offsets = source_offsets_.data();
  product.results = in_workspace(task, kResults);
  product.result_plane_size = result_plane_size_;
  product.first_channel = range.first_channel;
  return product;
}

std::string DirectPass::describe() const {
  const bool folds =
      call_.pass != BS_UPDAT && tiling_.low_weight_count > 0 && can_fold_last(bands_.shape.result_pixels, common_);
  return join(name(), ": ", tiling_.rows->describe(), " in ", tiling_.ranges.size(), " channel ranges; ",
              bands_.count(), " bands of ", bands_.shape.samples, " samples by ", bands_.axes[0].length, "x",
              bands_.axes[1].length, "x", bands_.axes[2].length, " positions, in ", bands_.shape.result_vectors,
              " vectors from ", bands_.shape.boxes, " boxes", folds ? ", the last folded" : "");
}

}  // namespace blocksparse::cpu
