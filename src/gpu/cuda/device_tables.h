// Tables on a device. Each is uploaded by the first call that needs it, and stays for as long as its plan does.
#pragma once

#include "gpu/cuda/cells.h"
#include "gpu/cuda/runtime.h"

namespace blocksparse::cuda {

// Makes a device the thread's current one for a while.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

  int32_t device() const { return device_; }

 private:
  int32_t previous_, device_;
};

// A copy of host memory on the current device. It is complete on construction, so any stream may read it.
class Upload {
 public:
  Upload(const bs_cuda_context& context, std::string_view bytes);
  template <typename Row>
  Upload(const bs_cuda_context& context, const std::vector<Row>& rows)
      : Upload(context, {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)}) {}

  template <typename Row>
  const Row* rows() const {
    return static_cast<const Row*>(memory_.get());
  }

  // The copy of a table that lies within `original`.
  template <typename Row>
  Table<Row> twin(Table<Row> table, std::string_view original) const {
    const char* start = rows<char>() + (reinterpret_cast<const char*>(table.rows) - original.data());
    return {reinterpret_cast<const Row*>(start), table.size};
  }

 private:
  std::shared_ptr<void> memory_;
};

// Scratch from the context's allocator, for the length of a call. Null if there is no room.
using Scratch = std::shared_ptr<void>;
Scratch try_scratch(const bs_cuda_context& context, size_t bytes);

struct DeviceCells {
  DeviceCells(const bs_cuda_context& context, const CellTiling& tiling);

  Upload channels, sources, results, panels, first_cells, pairs;
  Cells cells;
};

}  // namespace blocksparse::cuda
