// Direct convolution on packed bands, which takes any call. A task packs a band of its group's source channels into
// planes that fit the second-level cache, and takes each of the group's channel ranges through them.
#pragma once

#include "cpu/direct/choose.h"

namespace blocksparse::cpu {

class DirectPass : public Pass {
 public:
  // An algorithm with a HeightTransform gets `transform_bytes` of each workspace for its own use.
  DirectPass(const Request& request, BandChoice choice, int64_t transform_bytes = 0);

  // A transform may have to run again.
  bool takes_residual_in_place() const override { return !choice_.transform; }

 protected:
  enum WorkspaceSection {
    kSources,
    kResults,
    kPrivateWeights,
    kTransform,
    kOffsets,
    kPieces,
    kColumnTiles,
    kStretches,
    kLookahead
  };

  // The steps that an algorithm with a HeightTransform replaces.
  virtual std::string name() const { return "direct convolution"; }
  virtual void transform_sources(const Task&, const Group&) const {}
  virtual void transform_gradients(const Task&, const ChannelRange&, const Band&) const {}
  virtual char* weights_to_multiply(const Task& task, int32_t range) const;
  virtual void multiply(const Task& task, const Product& product, const RowTile& tile) const;
  virtual void correlate(const Task& task, const Product& product, const RowTile& tile) const;

  char* private_weights(const Task& task) const { return in_workspace(task, kPrivateWeights); }
  // Skips `first_weight` weights, each of which has `taps`.
  char* weights_at(char* start, int64_t first_weight, const Taps& taps) const {
    return start + first_weight * taps.live.size * common_.real_bytes;
  }
  void pack_weights(const Task& task, const RowTile& tile, char* to) const;
  void pack_weights(const Task& task, const ChannelRange& range, char* to) const;

  const BandChoice choice_;
  const Bands& bands_;
  const RangeTiling& tiling_;
  const std::shared_ptr<const ImageTaps> image_taps_;
  const Taps filter_taps_, product_taps_;  // the same, but for a HeightTransform
  // A plane of results has a row of pixels for each of the transform's results or points.
  const int64_t source_plane_size_, result_row_size_, result_plane_size_;
  const ProductKernels& product_kernels_;

 private:
  void run_task(const Task& task) const final;
  std::string describe() const final;

  void fill_source_offsets();
  void pack_sources(const Task& task, const Band& band, const Group& group) const;
  // Pixels whose offsets have been mapped. For channels first this cuts them into `pieces`.
  PixelMap pixel_map(const int64_t* offsets, int64_t vectors, bool of_sources, bool cover_padding, Piece* pieces) const;
  Product product_for(const Task& task, const ChannelRange& range) const;

  // convolve.cc
  void convolve(const Task& task, const Group& group) const;
  void map_column_tiles(const Task& task, const Band& band, Phase phase) const;
  void convolve_range(const Task& task, const Band& band, TapRange taps, int32_t range, int32_t next_range,
                      Lookahead& lookahead) const;
  Lookahead plan_lookahead(const Task& task, const Band& band, const Group& group) const;

  // filter_gradient.cc
  void filter_gradient(const Task& task, const Group& group) const;
  PixelMap map_gradients(const Task& task, const Band& band) const;
  char* sums_of(const Task& task, const ChannelRange& range, int64_t split) const;
  void finish_gradient(const Task& task, int32_t range) const;

  const bool looks_ahead_;
  const ImageKernels& image_kernels_;
  const WeightKernels& weight_kernels_;
  const TensorStrides source_strides_, result_strides_;
  std::vector<int32_t> source_offsets_;  // Product::offsets
};

}  // namespace blocksparse::cpu
