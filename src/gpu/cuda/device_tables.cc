#include "gpu/cuda/device_tables.h"

namespace blocksparse::cuda {

DeviceScope::DeviceScope(int32_t device)
    : previous_(current_device()), device_(device == BS_CURRENT_DEVICE ? previous_ : device) {
  if (device_ != previous_) set_device(device_);
}

DeviceScope::~DeviceScope() {
  if (device_ != previous_) guarded([&] { set_device(previous_); });
}

Upload::Upload(const bs_cuda_context& context, std::string_view bytes) {
  if (bytes.empty()) return;
  const bs_allocator allocator = context.tables;
  require(!allocator.allocate == !allocator.release, "an allocator needs both its functions");
  const int32_t device = current_device();  // which may fail, so before there is memory to lose
  void* memory = allocator.allocate ? allocator.allocate(allocator.pool, bytes.size()) : allocate(bytes.size());
  if (!memory) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes.size(), " bytes of tables");
  memory_.reset(memory, [allocator, device](void* own) {
    if (allocator.release) return allocator.release(allocator.pool, own);
    guarded([&] {  // fails harmlessly once the process has begun to unload the runtime
      const DeviceScope scope(device);
      release(own);
    });
  });
  copy_on(context.stream, memory, bytes.data(), bytes.size());
  synchronize(context.stream);
}

Scratch try_scratch(const bs_cuda_context& context, size_t bytes) {
  const bs_allocator allocator = context.scratch;
  require(!allocator.allocate == !allocator.release, "an allocator needs both its functions");
  if (allocator.allocate) {
    void* memory = allocator.allocate(allocator.pool, bytes);
    return memory ? Scratch(memory, [allocator](void* own) { allocator.release(allocator.pool, own); }) : nullptr;
  }
  try {
    return {allocate_on(context.stream, bytes),
            [stream = context.stream](void* own) { guarded([&] { release_on(stream, own); }); }};
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    return nullptr;
  }
}

DeviceCells::DeviceCells(const bs_cuda_context& context, const CellTiling& tiling)
    : channels(context, tiling.channels),
      sources(context, tiling.sources),
      results(context, tiling.results),
      panels(context, tiling.panels),
      first_cells(context, tiling.first_cells),
      pairs(context, tiling.pairs()),
      cells{channels.rows<int32_t>(),    sources.rows<Octet>(), results.rows<Octet>(),    panels.rows<Panel>(),
            first_cells.rows<int32_t>(), pairs.rows<int32_t>(), tiling.first_cells.back()} {}

}  // namespace blocksparse::cuda
