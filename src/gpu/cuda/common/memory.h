// Memory on a device. A table is uploaded by the first call that needs it, and stays for as long as its plan does.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/cache.h"
#include "core/tables.h"
#include "gpu/cuda/common/runtime.h"

namespace blocksparse::cuda {

// Makes a device the thread's current one for a while.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool has_switched_ = false;
  void* previous_context_ = nullptr;
};

// Both are on the current device, and null if it has no room.
using DeviceMemory = std::shared_ptr<void>;
DeviceMemory try_allocate(const bs_allocator& allocator, size_t bytes);  // to outlast the call
DeviceMemory try_scratch(const bs_cuda_context& context, size_t bytes);  // for the length of the call

// Scratch may have any alignment, and its use starts at the next multiple of this.
constexpr int64_t kScratchAlignment = 256;
char* aligned(void* memory);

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
  DeviceMemory memory_;
};

// The key in a Cache of tables that the context would put on the current device, with whatever else tells them apart.
template <typename... Details>
Cache::Key place_of_tables(const bs_cuda_context& context, Details... details) {
  return {current_device(), reinterpret_cast<intptr_t>(context.tables.pool), details...};
}

}  // namespace blocksparse::cuda
