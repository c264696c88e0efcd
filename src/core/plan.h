// Validated plans. Once one exists, a kernel that follows its tables stays within its tensors and writes every
// result exactly once.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "blocksparse.h"
#include "core/cache.h"
#include "core/directory.h"
#include "core/problem.h"
#include "core/tables.h"

namespace blocksparse {

template <typename Row>
Table<Row> table_of(const std::vector<Row>& rows) {
  return {rows.data(), static_cast<int64_t>(rows.size())};
}

// A private, aligned copy of the caller's tables.
class TableStore {
 public:
  explicit TableStore(std::string_view bytes);
  std::string_view bytes() const { return {words_.get(), size_}; }
  Directory directory() const { return {words_.get(), size_}; }

 private:
  std::unique_ptr<char[]> words_;
  size_t size_;
};

struct ChannelPlan {
  // The one live plan with these bytes: a layer's three passes and all its image sizes share it.
  static std::shared_ptr<const ChannelPlan> shared(std::string_view bytes);
  explicit ChannelPlan(std::string_view bytes);

  TableStore store;
  Sizes sizes;
  ChannelGrid fprop, bprop;
  Table<UpdatItem> updat;
  Cache cache;
};

Sizes read_sizes(const Directory& directory);

// Which blocks go to cuDNN.
struct RoutePlan {
  RoutePlan(std::string_view bytes, const ChannelPlan& channels);

  Table<int32_t> blocks_of(const CudnnCall& call) const { return blocks.slice(call.first_block, call.block_count); }

  TableStore store;
  Table<CudnnCall> calls;
  Table<int32_t> blocks;
  std::vector<int32_t> other_blocks;  // in order; the same bytes hold channel tables of these alone
};

struct ImagePlan {
  explicit ImagePlan(std::string_view bytes);

  TableStore store;
  Table<Magic> magic_trs;
  ImageGrid mpq, dhw;
};

Magic make_magic(int64_t divisor);

// Output i reads input i * stride + tap * dilation - pad_before, or zero outside the image.
struct AxisGeometry {
  int64_t input_size, output_size, filter_size, stride, dilation, pad_before;
};

// The same bytes as lut/image_tables.py gives. Refuses first a filter that `pairs` would make too large.
std::string derive_image_tables(const AxisGeometry axes[3], int64_t pairs);

int64_t element_bytes(int32_t dtype);
const char* pass_name(int32_t pass);

}  // namespace blocksparse

// A convolution's tables for one image size.
struct bs_plan : std::enable_shared_from_this<bs_plan> {
  bs_plan(std::string_view channel_bytes, std::string_view image_bytes);

  // The filter gradient follows the forward tables: its results are the output gradient that it reads.
  const blocksparse::ChannelGrid& channel_grid(int32_t pass) const {
    return pass == BS_BPROP ? channels->bprop : channels->fprop;
  }
  const blocksparse::ImageGrid& image_grid(int32_t pass) const { return pass == BS_BPROP ? image.dhw : image.mpq; }
  int64_t weight_count() const { return channels->sizes.pairs * image.mpq.taps(); }

  void set_routes(std::string_view route_bytes);

  std::shared_ptr<const blocksparse::ChannelPlan> channels;
  blocksparse::ImagePlan image;
  std::unique_ptr<const blocksparse::RoutePlan> routes;  // or null
  std::unique_ptr<const bs_plan> rest;                   // the plan of the routes' other blocks, or null
  mutable std::atomic<bool> has_warned_of_cudnn{false}, has_warned_of_plain_kernel{false};
  blocksparse::Cache cache;
};
