// Puts a depthwise candidate's tables on the device, and launches it.
#include "gpu/cuda/common/packed_filter.h"
#include "gpu/cuda/common/spreading.h"
#include "gpu/cuda/depthwise/choose.h"

namespace blocksparse::cuda::depthwise {
namespace {

class DepthwiseSchedule final : public Schedule {
 public:
  DepthwiseSchedule(const DepthwiseCandidate& of, const bs_cuda_context& context)
      : of_(of),
        facts_(device_facts()),
        phases_(context, of.program->phases),
        stacks_(context, of.program->stacks),
        pairs_(context, of.program->pairs),
        filter_(of.request.plan, of.request.problem, context, of.kernel, 0, of.scratch_bytes - kScratchAlignment) {}

  size_t scratch_bytes() const override { return of_.scratch_bytes; }

  void run(const Tensors& tensors, void* stream) const override {
    const Queue queue = facts_.queue(stream);
    const Columns& columns = of_.columns;
    const int32_t dtype = of_.request.problem.dtype, taps = of_.request.plan.image.mpq.taps();
    if (of_.request.problem.pass == BS_UPDAT) {
      return correlate(queue, dtype, of_.program->side, of_.blocks,
                       {columns, stacks_.rows<TapStack>(), make_magic(of_.groups), of_.splits, taps, tensors.source,
                        tensors.operand, reinterpret_cast<float*>(aligned(tensors.scratch)), pairs_.rows<int32_t>()},
                       tensors.result);
    }
    // As the dense filter of one output.
    const Spreading spreading{pairs_.rows<int32_t>(),       nullptr,          taps * columns.channels,
                              make_magic(columns.channels), make_magic(taps), true};
    const auto weights = filter_.get(tensors, stream, aligned(tensors.scratch),
                                     [&](void* to) { spread_weights(queue, dtype, spreading, tensors.operand, to); });
    convolve(queue, dtype, of_.blocks,
             {columns, phases_.rows<Phase>(), int32_t(of_.program->phases.size()), stacks_.rows<TapStack>(),
              tensors.source, weights.get(), tensors.result},
             tensors.epilogue);
  }

 private:
  const DepthwiseCandidate of_;
  const DeviceFacts facts_;
  const Upload phases_, stacks_, pairs_;
  const PackedFilter filter_;
};

}  // namespace

std::unique_ptr<const Schedule> DepthwiseCandidate::schedule(const bs_cuda_context& context) const {
  return std::make_unique<DepthwiseSchedule>(*this, context);
}

}  // namespace blocksparse::cuda::depthwise
