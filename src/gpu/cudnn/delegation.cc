#include "gpu/cudnn/delegation.h"

#include "gpu/cudnn/routes.h"

namespace blocksparse::cudnn {

class Delegation::OnEngines final : public gpu::Contender {
 public:
  OnEngines(std::shared_ptr<const Delegation> owner, Selection selection)
      : owner_(std::move(owner)), selection_(std::move(selection)) {}

  size_t scratch_bytes() const override { return selection_.scratch_bytes; }

  void run(const Tensors& tensors, const bs_cuda_context& context) const override {
    const std::lock_guard<std::mutex> lock(owner_->mutex_);
    owner_->execution_.run(tensors, context.stream, [&](size_t call, const Operands& operands, void* workspace) {
      selection_.engines[call]->run(context.stream, operands, workspace);
    });
    report_selection(selection_);
  }

 private:
  const std::shared_ptr<const Delegation> owner_;
  const Selection selection_;
};

size_t timed_engines(int32_t preference, size_t fastest) {
  return preference == BS_AUTOTUNE ? Selector::kMostCandidates : preference == BS_FASTEST ? fastest : 1;
}

Delegation::Delegation(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, Layout layout)
    : layout_(std::move(layout)),
      selector_(std::in_place, layout_,
                rest_bytes(layout_, {plan, call, cuda::device_facts().description, context.allow_tf32 != 0}),
                context.workspace_byte_limit, nullptr),
      execution_(plan, call, context, layout_) {}

// cuDNN may free memory or unload kernels with its plans.
Delegation::~Delegation() {
  guarded([&] {
    const cuda::OutsideCapture scope;
    selector_.reset();
  });
}

std::shared_ptr<const gpu::Contender> Delegation::contender(int32_t preference, size_t rank) const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return std::make_shared<OnEngines>(shared_from_this(), selector_->select(preference, rank));
}

}  // namespace blocksparse::cudnn
