#include "gpu/cuda/common/packed_filter.h"

#include "gpu/cuda/common/graphs.h"

namespace blocksparse::cuda {
namespace {

// A hash of all that a format may take from the image tables.
int64_t digest_of_taps(const ImageGrid& image) {
  std::string taps;
  for (int axis = 0; axis < 3; ++axis) {
    for (int32_t phase = 0; phase < image.axes[axis].result_step; ++phase) {
      for (const Run& run : image.runs_of(axis, phase)) taps += std::to_string(run.tap) + (run.count > 0 ? '+' : '-');
      taps += ',';
    }
    taps += ';';
  }
  return std::hash<std::string>{}(taps);
}

// Thrown through the cache, which then keeps nothing.
struct CannotKeep {};

}  // namespace

struct PackedFilter::Copy {
  Copy(const PackedFilter& format, void* stream, const Pack& pack) : channels(format.channels_.lock()) {
    if (is_capturing(stream)) throw CannotKeep{};  // neither allocating nor waiting is allowed
    memory = try_allocate(format.allocator_, format.bytes_ + kScratchAlignment);
    if (!memory) throw CannotKeep{};
    pack(aligned(memory.get()));
    synchronize(stream);
  }

  std::shared_ptr<const ChannelPlan> channels;  // so that no other map takes the address in the key
  DeviceMemory memory;
};

PackedFilter::PackedFilter(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context,
                           const char* format, int64_t variant, size_t bytes)
    : channels_(plan.channels),
      allocator_(context.tables),
      bytes_(bytes),
      key_{current_device(),
           reinterpret_cast<intptr_t>(context.tables.pool),
           reinterpret_cast<intptr_t>(plan.channels.get()),
           problem.pass,
           problem.dtype,
           problem.layout,
           digest_of_taps(plan.image_grid(problem.pass)),
           reinterpret_cast<intptr_t>(format),
           variant,
           static_cast<int64_t>(bytes)} {}

std::shared_ptr<const void> PackedFilter::get(const Tensors& tensors, void* stream, void* scratch,
                                              const Pack& pack) const {
  if (tensors.prepared) {
    try {
      const auto copy = tensors.prepared->get<Copy>(key_, *this, stream, pack);
      keep_for_graph(stream, copy);
      return {copy, aligned(copy->memory.get())};
    } catch (const CannotKeep&) {  // a later call tries again
    }
  }
  pack(scratch);
  return {std::shared_ptr<void>(), scratch};
}

}  // namespace blocksparse::cuda
