// The tables that both kinds of program have, on their way to the device and there.
#pragma once

#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/persistent/choose.h"

namespace blocksparse::cuda::persistent {

struct WalkTables {
  explicit WalkTables(const PersistentCandidate& candidate) : of(candidate) {}

  // Fills boxes with sectors of a tensor of `channels`, numbered from `first_sector`. Returns how many it took.
  int32_t add_boxes(Table<int32_t> sectors, int32_t first_sector, int32_t channels);
  // Gives the thread blocks of the next panel the boxes that were added last.
  void add_blocks(int32_t panel, int32_t source_boxes, int32_t gradient_boxes);

  const PersistentCandidate& of;
  std::vector<int32_t> box_channels;
  std::vector<Assignment> assignments;
  std::vector<Fragment> fragments;
};

class DeviceBox {
 public:
  DeviceBox(const bs_cuda_context& context, const BoxLayout& layout)
      : pixels_(context, layout.pixels), image_(layout.image) {}

  BoxedImage of(const void* tensor) const;

 private:
  Upload pixels_;
  BoxedImage image_;
};

class DeviceWalk {
 public:
  DeviceWalk(const WalkTables& tables, const bs_cuda_context& context);

  Walk over(const Tensors& tensors) const;
  const Column* columns() const { return columns_.rows<Column>(); }
  const Fragments& fragments() const { return fragment_table_; }

 private:
  Upload assignments_, box_channels_, columns_, fragments_;
  DeviceBox sources_;
  std::shared_ptr<const Upload> pairs_;
  Walk walk_;
  Fragments fragment_table_;
};

}  // namespace blocksparse::cuda::persistent
