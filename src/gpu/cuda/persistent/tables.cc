#include "gpu/cuda/persistent/tables.h"

#include "core/arithmetic.h"

namespace blocksparse::cuda::persistent {
namespace {

struct DevicePairs : Upload {
  DevicePairs(const bs_cuda_context& context, const BsrMatrix& matrix) : Upload(context, matrix.pairs()) {}
};

BoxLayout source_box(const PersistentCandidate& of) {
  const int32_t channels = of.request.plan.channel_grid(of.request.problem.pass).source_channels;
  return of.tile.source_box(*of.stencil, channels, of.pixel_bytes());
}

}  // namespace

int32_t WalkTables::add_boxes(Table<int32_t> sectors, int32_t first_sector, int32_t channels) {
  for (const int32_t sector : sectors) {
    const int32_t first = (sector - first_sector) * kSectorChannels;
    box_channels.insert(box_channels.end(), {first, first + 8 < channels ? first + 8 : -1});
  }
  box_channels.resize(round_up(box_channels.size(), of.box_channels / 8), -1);
  return ceil_div(sectors.size, of.sectors_in_box());
}

void WalkTables::add_blocks(int32_t panel, int32_t source_boxes, int32_t gradient_boxes) {
  const int32_t blocks = of.blocks_of_panels[panel], boxes = source_boxes + gradient_boxes;
  const int32_t first_box = box_channels.size() / (of.box_channels / 8) - boxes;
  for (int32_t block = 0; block < blocks; ++block) {
    assignments.push_back({block, blocks, first_box, boxes, source_boxes, panel, 0, 0});
  }
}

BoxedImage DeviceBox::of(const void* tensor) const {
  BoxedImage image = image_;
  image.data = tensor;
  image.pixels = pixels_.rows<Pixel>();
  return image;
}

DeviceWalk::DeviceWalk(const WalkTables& tables, const bs_cuda_context& context)
    : assignments_(context, tables.assignments),
      box_channels_(context, tables.box_channels),
      columns_(context, tables.of.tile.columns(*tables.of.stencil)),
      fragments_(context, tables.fragments),
      sources_(context, source_box(tables.of)) {
  const PersistentCandidate& of = tables.of;
  const bs_plan& plan = of.request.plan;
  const Cache::Key key = place_of_tables(context, of.request.problem.pass == BS_BPROP);
  pairs_ = plan.channels->cache.get<DevicePairs>(key, context, *of.steps->matrix);
  walk_ = {assignments_.rows<Assignment>(),
           of.tile.tiles(*of.stencil),
           {of.stages, of.stage_bytes, of.pixel_bytes(), nullptr},
           box_channels_.rows<int32_t>(),
           {},
           of.tile.row_pixels(*of.stencil) * of.pixel_bytes()};
  fragment_table_ = {fragments_.rows<Fragment>(), pairs_->rows<int32_t>(), int32_t(tables.fragments.size()),
                     int32_t(plan.image.mpq.taps())};
}

Walk DeviceWalk::over(const Tensors& tensors) const {
  Walk walk = walk_;
  walk.sources = sources_.of(tensors.source);
  walk.ring.stall_flag = tensors.stall_flag;
  return walk;
}

}  // namespace blocksparse::cuda::persistent
