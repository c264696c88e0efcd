#include "gpu/cuda/common/memory.h"

#include "core/arithmetic.h"
#include "core/error.h"

namespace blocksparse::cuda {

DeviceScope::DeviceScope(int32_t device) {
  const int32_t current = current_device();
  if (device == BS_CURRENT_DEVICE) return;
  previous_context_ = current_context();
  if (previous_context_ && device == current) return;
  set_device(device);
  has_switched_ = true;
}

// Going back by set_device would make a context, with its hundreds of megabytes, on a device that had none.
DeviceScope::~DeviceScope() {
  if (has_switched_) guarded([&] { set_context(previous_context_); });
}

namespace {

bool is_given(const bs_allocator& allocator) {
  require(!allocator.allocate == !allocator.release, "an allocator needs both its functions");
  return allocator.allocate;
}

DeviceMemory borrow(const bs_allocator& allocator, size_t bytes) {
  void* memory = allocator.allocate(allocator.pool, bytes);
  if (!memory) return nullptr;
  return {memory, [allocator](void* lent) { allocator.release(allocator.pool, lent); }};
}

DeviceMemory from_cuda_malloc(size_t bytes) {
  const int32_t device = current_device();  // which may fail, so before there is memory to lose
  return {allocate(bytes), [device](void* memory) {
            guarded([&] {  // fails harmlessly once the process has begun to unload the runtime
              const DeviceScope scope(device);
              release(memory);
            });
          }};
}

DeviceMemory from_stream_pool(void* stream, size_t bytes) {
  return {allocate_on(stream, bytes), [stream](void* memory) { guarded([&] { release_on(stream, memory); }); }};
}

template <typename Allocate>
DeviceMemory null_if_full(Allocate body) {
  try {
    return body();
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    return nullptr;
  }
}

}  // namespace

DeviceMemory try_allocate(const bs_allocator& allocator, size_t bytes) {
  return is_given(allocator) ? borrow(allocator, bytes) : null_if_full([&] { return from_cuda_malloc(bytes); });
}

DeviceMemory try_scratch(const bs_cuda_context& context, size_t bytes) {
  if (is_given(context.scratch)) return borrow(context.scratch, bytes);
  return null_if_full([&] { return from_stream_pool(context.stream, bytes); });
}

char* aligned(void* memory) {
  return reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(memory), kScratchAlignment));
}

Upload::Upload(const bs_cuda_context& context, std::string_view bytes) {
  if (bytes.empty()) return;
  memory_ = is_given(context.tables) ? borrow(context.tables, bytes.size()) : from_cuda_malloc(bytes.size());
  if (!memory_) fail(BS_OUT_OF_MEMORY, "the GPU has no room for ", bytes.size(), " bytes of tables");
  upload(context.stream, memory_.get(), bytes.data(), bytes.size());
}

}  // namespace blocksparse::cuda
