#include "gpu/cuda/common/memory.h"

#include "core/arithmetic.h"
#include "core/error.h"

namespace blocksparse::cuda {

DeviceScope::DeviceScope(int32_t device)
    : previous_(current_device()), device_(device == BS_CURRENT_DEVICE ? previous_ : device) {
  if (device_ != previous_) set_device(device_);
}

DeviceScope::~DeviceScope() {
  if (device_ != previous_) guarded([&] { set_device(previous_); });
}

namespace {

// From the caller's allocator, or from `own` where the caller has none.
template <typename Own>
DeviceMemory try_allocator(const bs_allocator& allocator, size_t bytes, Own own) {
  require(!allocator.allocate == !allocator.release, "an allocator needs both its functions");
  if (allocator.allocate) {
    void* memory = allocator.allocate(allocator.pool, bytes);
    if (!memory) return nullptr;
    return {memory, [allocator](void* lent) { allocator.release(allocator.pool, lent); }};
  }
  try {
    return own();
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    return nullptr;
  }
}

}  // namespace

DeviceMemory try_allocate(const bs_allocator& allocator, size_t bytes) {
  return try_allocator(allocator, bytes, [&] {
    const int32_t device = current_device();  // which may fail, so before there is memory to lose
    return DeviceMemory(allocate(bytes), [device](void* memory) {
      guarded([&] {  // fails harmlessly once the process has begun to unload the runtime
        const DeviceScope scope(device);
        release(memory);
      });
    });
  });
}

DeviceMemory try_scratch(const bs_cuda_context& context, size_t bytes) {
  return try_allocator(context.scratch, bytes, [&] {
    return DeviceMemory(allocate_on(context.stream, bytes),
                        [stream = context.stream](void* memory) { guarded([&] { release_on(stream, memory); }); });
  });
}

char* aligned(void* memory) {
  return reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(memory), kScratchAlignment));
}

Upload::Upload(const bs_cuda_context& context, std::string_view bytes) {
  if (bytes.empty()) return;
  memory_ = try_allocate(context.tables, bytes.size());
  if (!memory_) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes.size(), " bytes of tables");
  copy_on(context.stream, memory_.get(), bytes.data(), bytes.size());
  synchronize(context.stream);
}

}  // namespace blocksparse::cuda
