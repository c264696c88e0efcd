// Gives a kernel the filter in the format that it reads, packed once where the caller promises constant weights.
#pragma once

#include <functional>

#include "core/plan.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cuda {

class PackedFilter {
 public:
  // Queues the packing of the call's filter on the call's stream.
  using Pack = std::function<void(void* packed)>;

  // For the current device. A format may depend on the map, the pass, the dtype, the layout, and the order, phases and
  // liveness of the taps. `format`, which is compared by address, and `variant` must cover all else. Batch sizes and
  // most image sizes thus share one copy.
  PackedFilter(const bs_plan& plan, const Problem& problem, const bs_cuda_context& context, const char* format,
               int64_t variant, size_t bytes);

  // The copy that `tensors.prepared` holds. The first call packs it and waits for the stream, so any stream may read
  // it. Packs into `scratch` instead if the weights are not prepared, or if there is no copy yet and none can be made:
  // the device is full, or the stream is being captured into a graph. The result is aligned to kScratchAlignment if
  // `scratch` is. Hold it until the kernels that read it are queued. A copy that a graph has captured stays for as
  // long as the graph does.
  std::shared_ptr<const void> get(const Tensors& tensors, void* stream, void* scratch, const Pack& pack) const;

 private:
  struct Copy;

  std::weak_ptr<const ChannelPlan> channels_;
  bs_allocator allocator_;
  size_t bytes_;
  Cache::Key key_;
};

}  // namespace blocksparse::cuda
